"""Every polars and Arrow type gives the fit that the equivalent pandas column gives."""

import datetime
from decimal import Decimal
from itertools import islice

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pandas.testing import assert_series_equal

from mlreg import DataError, LinearML, Logit, OrderedLogit
from mlreg.frames.adapter import FrameAdapter

CODES = [2, 0, 1, None, 1, 2, 0, 0, 2, 1, 1, 2]
Y = np.random.default_rng(0).normal(size=len(CODES))
ZONE = "America/New_York"


def map_codes(*values):
    return [None if code is None else values[code] for code in CODES]


TEXT = map_codes("a", "b", "c")
NUMBERS = map_codes(1, 2, 5)
DECIMALS = map_codes(Decimal("1.5"), Decimal("2.0"), Decimal("5.5"))
LONG_IDS = map_codes(2**62, 2**62 + 1, 2**62 + 2)
FLAGS = map_codes(True, False, True)
DATES = map_codes(*(datetime.date(2020, month, 1) for month in (1, 2, 7)))
TIMES = map_codes(*(datetime.time(hour) for hour in (1, 9, 22)))
DURATIONS = map_codes(*(datetime.timedelta(days) for days in (1, 2, 10)))
INSTANTS = map_codes(*(pd.Timestamp(2020, 1, 1, h, tz=ZONE) for h in (1, 9, 22)))
ORDERED = pd.Categorical(TEXT, ["b", "c", "a"], ordered=True)
FLOATS = pd.Series(NUMBERS, dtype=float)

#: The term, the pandas column, and the polars and Arrow columns that should match it.
CASES = {
    "number": (
        "x",
        FLOATS,
        [pl.Series(NUMBERS, dtype=t) for t in (pl.Int8, pl.UInt64, pl.Int128)]
        + [pl.Series(FLOATS).cast(t) for t in (pl.Float16, pl.Float32)]
        + [pa.array(NUMBERS, t) for t in (pa.uint8(), pa.float16(), pa.float32())],
    ),
    "decimal": ("x", pd.Series(DECIMALS), [pl.Series(DECIMALS), pa.array(DECIMALS)]),
    "long id": (
        "C(x)",
        pd.array(LONG_IDS, "Int64"),
        [pl.Series(LONG_IDS, dtype=pl.UInt128), pa.array(LONG_IDS)],
    ),
    "boolean": ("x", pd.array(FLAGS), [pl.Series(FLAGS), pa.array(FLAGS)]),
    "text": (
        "x",
        TEXT,
        [
            pl.Series(TEXT, dtype=pl.Categorical),
            pa.array(TEXT, pa.large_string()),
            pa.array(TEXT).dictionary_encode(),
            pa.array(TEXT).dictionary_encode("encode"),
            pa.chunked_array([TEXT[:5], TEXT[5:]]).dictionary_encode(),
        ],
    ),
    "numeric categories": (
        "x",
        pd.Categorical(NUMBERS),
        [pa.array(NUMBERS).dictionary_encode()],
    ),
    "ordered": (
        "x",
        ORDERED,
        [pl.Series(TEXT, dtype=pl.Enum(["b", "c", "a"])), pa.array(ORDERED)],
    ),
    "date": (
        "I(x.dt.month) + C(x):y0",
        pd.to_datetime(DATES),
        [pl.Series(DATES), pa.array(DATES), pa.array(DATES, pa.date64())],
    ),
    "time": ("C(x)", TIMES, [pl.Series(TIMES), pa.array(TIMES, pa.time64("ns"))]),
    "duration": (
        "I(x.dt.days)",
        pd.to_timedelta(DURATIONS),
        [pl.Series(DURATIONS), pa.array(DURATIONS)],
    ),
    "time zone": (
        "I(x.dt.hour)",
        pd.Series(INSTANTS),
        [pl.Series(pd.Series(INSTANTS)), pa.array(pd.Series(INSTANTS))],
    ),
}


def generate_tables(column):
    others = {"y": Y, "y0": np.arange(len(Y)) % 5.0}
    yield others | {"x": column}
    if isinstance(column, pl.Series):
        yield pl.DataFrame(others | {"x": column})
        return
    yield (table := pa.table(others | {"x": column}))
    yield (frame := table.to_pandas(types_mapper=pd.ArrowDtype))
    yield dd.from_pandas(frame, npartitions=2)


@pytest.mark.parametrize("case", CASES)
def test_fit_matches_pandas(case):
    term, pandas_column, columns = CASES[case]
    frame = pd.DataFrame(next(generate_tables(pandas_column)))
    expected = LinearML.from_formula(f"y ~ {term}", frame).fit()
    for column in columns:
        for table in generate_tables(column):
            actual = LinearML.from_formula(f"y ~ {term}", table).fit()
            assert_series_equal(actual.params, expected.params)
            if not isinstance(table, dd.DataFrame):
                assert_series_equal(expected.predict(table), expected.predict(frame))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("ignore:With only . clusters")
def test_clusters_match_pandas(case):
    _, pandas_column, columns = CASES[case]

    def compute_errors(table):
        model = LinearML.from_formula("y ~ y0", table, subset="y0 != 3")
        return model.fit(cov_type="cluster", cov_kwds={"groups": "x"}).bse

    expected = compute_errors(pd.DataFrame(next(generate_tables(pandas_column))))
    for table in generate_tables(columns[-1]):
        assert_series_equal(compute_errors(table), expected)


def test_unordered_dictionary_response_requires_event():
    labels = pa.array(["control", "case", "case"] * 4).dictionary_encode()
    for column in labels, pl.Series(labels):
        for table in generate_tables(column):
            with pytest.raises(DataError, match="event="):
                Logit.from_formula("x ~ y", table)


def test_enum_is_an_ordered_response():
    enum = pl.Series(TEXT, dtype=pl.Enum(["b", "c", "a"]))
    actual = OrderedLogit.from_formula("x ~ y", {"x": enum, "y": Y}).fit()
    expected = OrderedLogit.from_formula("x ~ y", {"x": ORDERED, "y": Y}).fit()
    assert_series_equal(actual.params, expected.params)


@pytest.mark.parametrize(
    "column",
    [
        pl.Series([{"a": 1, "b": 2}] * 12),
        pl.Series([[1, 2]] * 12),
        pl.Series([[1, 2]] * 12, dtype=pl.Array(pl.Int64, 2)),
        pa.array([{"a": 1}] * 12),
        pa.array([[1, 2]] * 12),
        pa.array([[("a", 1)]] * 12, pa.map_(pa.string(), pa.int8())),
    ],
)
def test_nested_column_is_rejected_only_if_used(column):
    for table in islice(generate_tables(column), 3):
        assert LinearML.from_formula("y ~ y0", table, subset="y0 < 4").fit().nobs == 10
        with pytest.raises(DataError, match="one value in each row"):
            LinearML.from_formula("y ~ x", table)


@pytest.mark.parametrize(
    "column",
    [
        pl.Series([object()] * 12, dtype=pl.Object),
        pl.Series([None] * 12),
        pl.Series([2**100] * 12, dtype=pl.Int128),
        pl.Series([b"a"] * 12),
        pa.nulls(12),
        pa.array([b"0123456789abcdef"] * 12, pa.uuid()),
        pa.array(["a"] * 12, pa.string_view()),
        pa.array([(1, 2, 3)] * 12, pa.month_day_nano_interval()),
        pa.RunEndEncodedArray.from_arrays([12], [1.5]),
    ],
)
def test_unused_column_of_any_type_is_ignored(column):
    for table in islice(generate_tables(column), 2):
        assert LinearML.from_formula("y ~ y0", table, subset="y0 < 4").fit().nobs == 10


def test_float32_is_preserved():
    masked = np.ma.masked_invalid(FLOATS.to_numpy("float32"))
    polars = pl.Series(NUMBERS, dtype=pl.Float32)
    for column in masked, polars, pa.array(NUMBERS, pa.float32()):
        for table in islice(generate_tables(column), 1 if column is masked else 3):
            assert FrameAdapter(table).get_column("x").dtype == np.float32
