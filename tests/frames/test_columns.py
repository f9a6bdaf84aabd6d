"""Columns of every dtype, and irregular CSV files."""

import io
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal

from mlreg.errors import DataError, FormulaError, MLRegError, MLRegWarning
from mlreg.models.problem_builder import build_model_frame
from tests.formula.support import (
    build_design,
    build_new_design,
    create_data,
    get_design,
)

DATA = create_data()
FORMULA = "y ~ x * g + C(k) + h + b + I(k^2) + I(x > 0)"


def import_pyarrow():
    return pytest.importorskip("pyarrow")


def import_polars():
    return pytest.importorskip("polars")


def to_arrow(data):
    return import_pyarrow().Table.from_pandas(data, preserve_index=False)


CONVERSIONS = {
    "nullable": lambda d: d.convert_dtypes(),
    "arrow dtypes": lambda d: (
        import_pyarrow() and d.convert_dtypes(dtype_backend="pyarrow")
    ),
    "arrow dictionary": lambda d: to_arrow(d.astype({"g": "category"})).to_pandas(
        types_mapper=pd.ArrowDtype
    ),
    "objects": lambda d: d.astype(object),
    "categories": lambda d: d.astype({"g": "category", "k": "category"}).assign(k=d.k),
    "decimals": lambda d: d.assign(x=[Decimal(x) for x in d.x]),
    "sparse": lambda d: d.astype({"x": "Sparse[float]"}),
    "arrow table": to_arrow,
    "polars": lambda d: import_polars().from_arrow(to_arrow(d)),
    "arrays": lambda d: {name: column.to_numpy() for name, column in d.items()},
    "lists": lambda d: d.to_dict("list"),
    "series": lambda d: dict(d.items()),
    "masked": lambda d: d.to_dict("list") | {"x": np.ma.masked_invalid(d.x.to_numpy())},
}


@pytest.mark.parametrize("has_missing", [False, True])
@pytest.mark.parametrize("kind", CONVERSIONS)
def test_design_is_independent_of_table_type(kind, has_missing):
    data, incomplete_columns = (
        DATA.copy(),
        ["y", "x", "k", "g", "b"] if has_missing else [],
    )
    for row, name in enumerate(incomplete_columns):
        data[name] = data[name].where(data.index != row)
    expected = build_design(FORMULA, DATA.iloc[len(incomplete_columns) :])
    converted = CONVERSIONS[kind](data)
    model_frame = build_model_frame(FORMULA, converted)
    assert_frame_equal(get_design(model_frame), expected, check_index_type=False)
    assert model_frame.dropped_count == len(incomplete_columns)
    new_matrix = build_new_design(model_frame.design_specs[""], converted)
    assert_array_equal(new_matrix[-len(expected) :], expected)


def test_narrow_dtypes_are_computed_in_float64():
    data = {"y": [1, 2], "a": np.int8([100, -128]), "f": np.float32([0.1, 3e30])}
    actual = build_design("y ~ 0 + I(a**2) + I(f * f) + a:f", data)
    a, f = data["a"].astype(float), data["f"].astype(float)
    assert_array_equal(actual.T, [a**2, f * f, a * f])


def test_integer_levels_are_exact_beyond_float64_precision():
    ids = 2**60 + np.arange(3)
    data = pd.DataFrame({"y": [1, 2, 3], "id": ids, "year": [2001.0, 1999.0, 2001.0]})
    assert list(build_design("y ~ 0 + C(id) + C(year)", data)) == [
        *(f"C(id)[{i}]" for i in ids),
        "C(year)[T.2001]",
    ]


@pytest.mark.parametrize(
    "invalid_text", ["1,234", "3,5", "12%", "n/a", ".", "$ 5", " "]
)
@pytest.mark.parametrize(
    "formula", ["y ~ t", "y ~ log(t)", "y ~ I(t * 2)", "t ~ y", "y ~ I(t > 1)"]
)
@pytest.mark.filterwarnings("ignore:.*blank level")
def test_mostly_numeric_text_is_rejected(formula, invalid_text):
    data = pd.DataFrame({"y": range(5), "t": ["1", "2.5", invalid_text, "7", "9"]})
    with pytest.raises(DataError, match=r"'t' is text.*C\(t\)") as caught:
        build_model_frame(formula, data)
    assert repr(invalid_text) in str(caught.value)


def test_explicit_factor_accepts_mostly_numeric_text():
    data = pd.DataFrame({"y": range(4), "t": [2, "n/a", 10, 2]})
    assert list(build_design("y ~ C(t)", data))[1:] == ["C(t)[T.10]", "C(t)[T.n/a]"]
    assert (
        build_design("y ~ t", data.astype({"t": str}).astype({"t": "category"})).shape[
            1
        ]
        == 3
    )


@pytest.mark.parametrize(
    "create_table",
    [lambda d: import_polars().DataFrame(d), lambda d: import_pyarrow().table(d), dict],
)
def test_large_ids_stay_distinct_with_missing_values(create_table):
    data = create_table({"y": [1, 2, 3], "id": [2**60, 2**60 + 1, None]})
    assert_array_equal(build_design("y ~ 0 + C(id)", data), np.eye(2))


def test_text_converted_in_formula_accepts_new_values():
    data = {"y": [1, 2], "t": ["1,5", "2,5"], "u": ["3", "4"]}
    model_frame = build_model_frame(
        "y ~ 0 + t.str.replace(',', '.').astype(float) + as.numeric(u)", data
    )
    assert_array_equal(get_design(model_frame), [[1.5, 3], [2.5, 4]])
    assert_array_equal(
        build_new_design(model_frame.design_specs[""], {"t": "7,5", "u": "9"}),
        [[7.5, 9]],
    )


def test_text_levels_sort_case_insensitively_and_are_not_evaluated():
    levels = ["<b>", "a", "B", "c", "É", "f", "Nan", "None", "x') + ('"]
    data = {"y": range(9), "g": levels[::-1]}
    assert list(build_design("y ~ 0 + g", data)) == [f"g[{level}]" for level in levels]


def test_confusable_levels_stay_distinct_with_warning():
    data = {"y": range(4), "g": ["male", "Male", "male ", "female"]}
    with pytest.warns(MLRegWarning, match="'g'.*'male', 'Male', 'male '"):
        assert build_design("y ~ g", data).shape == (4, 4)


def test_model_frame_does_not_encode_binary_response():
    (response,) = build_model_frame(
        "y ~ 1", {"y": ["Yes", "no ", "yes", "NO"]}
    ).response
    assert response.levels == ("NO", "no ", "yes", "Yes")
    assert not response.is_declared


def test_categorical_preserves_order_and_drops_unused_levels():
    g = pd.Categorical(
        ["lo", "hi", "top", "lo"], ["none", "lo", "mid", "hi", "top"], True
    )
    data = pd.DataFrame({"y": [1, 2, None, 4], "g": g})
    actual = build_design("y ~ g + as.numeric(g) + I(g > 'mid')", data)
    assert list(actual)[1] == "g[T.hi]"
    assert_array_equal(actual.iloc[:, 1:].T, [[0, 1, 0], [2, 4, 2], [0, 1, 0]])


def test_polars_enum_preserves_order():
    data = import_polars().DataFrame(
        {
            "y": [1, 2],
            "g": import_polars().Series(
                ["hi", "lo"], dtype=import_polars().Enum(["lo", "hi"])
            ),
        }
    )
    assert list(build_design("y ~ g", data)) == ["Intercept", "g[T.hi]"]


DAYS = pd.Series(pd.to_datetime(["2020-03-01", "2019-01-02", "2020-03-01"]))


@pytest.mark.parametrize(
    "dates",
    [
        DAYS,
        DAYS - DAYS[0],
        DAYS.dt.date,
        DAYS.dt.tz_localize("UTC"),
        DAYS.astype(str),
        DAYS.dt.to_period("M"),
    ],
)
def test_dates_are_rejected_unless_explicit_factor(dates):
    data = pd.DataFrame({"y": range(3), "d": dates})
    for formula in "y ~ d", "y ~ I(d / 7)":
        with pytest.raises(DataError, match=r"'d' holds dates.*dt\.days"):
            build_model_frame(formula, data)
    assert_array_equal(build_design("y ~ C(d)", data).iloc[:, 1], [1, 0, 1])


def test_dates_can_be_converted_and_compared():
    data = pd.DataFrame({"y": range(3), "d": DAYS})
    model_frame = build_model_frame(
        "y ~ d.dt.year + I(d >= '2020-01-01') + I(d == '2019-01-02')", data
    )
    assert_array_equal(
        get_design(model_frame).iloc[:2], [[1, 2020, 1, 0], [1, 2019, 0, 1]]
    )
    new = {"d": pd.Timestamp("2031-05-05")}
    assert_array_equal(
        build_new_design(model_frame.design_specs[""], new), [[1, 2031, 1, 0]]
    )


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ big", "'big' is infinite in row 'r'"),
        ("big ~ y", "'big' is infinite in row 'r'"),
        ("y ~ log(x + 1)", r"log\(x \+ 1\) is infinite .* row 'p'.* x = -1"),
        ("sqrt(x) ~ y", r"sqrt\(x\) is .* row 'p'"),
        ("y ~ offset(log(x))", "rows 'p', 'q'"),
        ("y ~ I(log(x) > 0)", r"log\(x\) > 0.*undefined.*x = -1"),
        ("y ~ scale(log(x))", r"scale\(log\(x\)\).*NaN"),
        ("y ~ cut(x, c(-1, 0, 1))", "-1.0 lie outside"),
        ("y ~ factor(x, levels=c(0, 1))", "the value -1"),
        ("y ~ huge:I(huge)", "overflows"),
        ("y ~ g", "'g' has only the level 'a'"),
        ("cbind(y, x, x) ~ 1", "3 columns"),
    ],
)
def test_error_names_invalid_values(formula, message):
    columns = {
        "y": [1, 2, 3],
        "x": [-1, 0, 1],
        "big": [1, 2, np.inf],
        "huge": 1e200,
        "g": "a",
    }
    with pytest.raises(DataError, match=message):
        build_model_frame(formula, pd.DataFrame(columns, list("pqr")))


def test_duplicate_column_name_is_rejected_only_if_used():
    data = DATA[["y", "x", "z", "z"]]
    assert build_design("y ~ x", data).shape == (60, 2)
    for formula in "y ~ z", "y ~ .":
        with pytest.raises(DataError, match="Several columns are named 'z'"):
            build_model_frame(formula, data)


CSV_DATA = DATA[["y", "x", "g"]].round(3)
CSV = CSV_DATA.to_csv(index=False, lineterminator="\n")
DECIMAL_COMMA_CSV = CSV_DATA.to_csv(index=False, sep=";", decimal=",")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CSV + ",,\n,,\n\n", {}),
        (CSV.replace("\n", "\n\n"), {"skip_blank_lines": False}),
        ("y,x,g\n" + CSV[6:].replace(",", " ,", 1).replace("\n", "\n "), {}),
        (DECIMAL_COMMA_CSV, {"sep": ";", "decimal": ","}),
        ("\ufeff" + CSV, {}),
    ],
    ids=["empty rows", "blank lines", "spaces", "decimal commas", "byte order mark"],
)
def test_irregular_csv_gives_same_design(text, options):
    data = pd.read_csv(io.StringIO(text), **options)
    assert_allclose(
        build_design("y ~ x + g", data), build_design("y ~ x + g", CSV_DATA)
    )


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CSV_DATA.to_csv(index=False, sep=";"), {}, "no column 'y'.*sep=';'"),
        (DECIMAL_COMMA_CSV, {}, "no column 'y'.*sep=';'"),
        (DECIMAL_COMMA_CSV, {"sep": ";"}, "'y' is text.*decimal="),
        ("Survey of 2020,,\n" + CSV, {}, "no column 'y'.*skiprows="),
        ("Survey of 2020\n" + CSV, {}, "no column 'y'.*'Survey of 2020'"),
        (CSV.replace(",", ", "), {}, "no column 'x'. Did you mean ' x'"),
        (CSV + "Total,0.5,all\n", {}, "'y' is text.*'Total'"),
    ],
    ids=["semicolons", "both", "commas", "title", "bare title", "spaces", "footer"],
)
def test_error_names_cause_of_misparsed_csv(text, options, message):
    with pytest.raises((FormulaError, DataError), match=message):
        build_model_frame("y ~ x + g", pd.read_csv(io.StringIO(text), **options))


@pytest.mark.parametrize(
    "data",
    [
        None,
        "a.csv",
        np.ones((3, 2)),
        {"y": [1, 2], "x": [1]},
        {"y": [1], "x": [[1, 2]]},
        {"y": [1], "x": [1j]},
        {"y": [1], "x": [10**400]},
    ],
)
def test_invalid_table_is_rejected(data):
    with pytest.raises(MLRegError):
        build_model_frame("y ~ x", data)
