"""Input errors that would silently change a fit, tested through the public models."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from mlreg import Bernoulli, DataError, FormulaError, LinearML, Logit

INCOMPLETE_DATA = pd.DataFrame(
    {
        "y": [0, 1, 0, 1, 1, 0],
        "z": [0, 1, np.nan, 2, np.nan, 1],
        "g": ["a", None, "b", "a & b", "a", None],
        "is on": [True, False, None, True, False, None],
        "day": pd.to_datetime(["2020-01-01", None, *["2021-01-01"] * 4]),
    }
)


def fit_mean(y):
    return LinearML.from_formula("y ~ 1", {"y": y}).fit()


# The rows that R's subset() keeps.
@pytest.mark.parametrize(
    ("query", "rows"),
    [
        ("z != 0", [1, 3, 5]),
        ("z != '0'", [1, 3, 5]),
        ("~(z > 1)", [0, 1, 5]),
        ("not 0 < z < 2", [0, 3]),
        ("g != 'a'", [2, 3]),
        ("g != 'a & b'", [0, 2, 4]),
        ("z > 0 | g == 'b'", [1, 2, 3, 5]),
        ("~(z > 0 & g == 'b')", [0, 3, 4]),
        ("g not in ['a']", [1, 2, 3, 5]),
        ("z.isna() or z != 1", [0, 2, 3, 4]),
        ("z.fillna(0) != 1", [0, 2, 3, 4]),
        ("~`is on`", [1, 4]),
        ("day != '2020-01-01'", [2, 3, 4, 5]),
    ],
)
def test_subset_excludes_rows_where_query_is_na(query, rows):
    for data in (
        INCOMPLETE_DATA,
        INCOMPLETE_DATA.convert_dtypes(),
        INCOMPLETE_DATA.astype({"g": "category"}),
    ):
        result = Bernoulli.from_formula("y ~ 1", data, subset=query).fit()
        assert list(result.fittedvalues.index) == rows


@pytest.mark.parametrize("query", ["z", "~z", "w = z > 0", ""])
def test_nonboolean_query_is_rejected(query):
    with pytest.raises(DataError, match=r"subset=.*DataFrame\.query"):
        Bernoulli.from_formula("y ~ 1", INCOMPLETE_DATA, subset=query)


def test_removing_absent_offset_is_rejected():
    with pytest.raises(FormulaError, match=r"offset\(z\) is removed.*offset\(-x\)"):
        LinearML.from_formula("y ~ 1 - offset(z)", INCOMPLETE_DATA)
    result = LinearML.from_formula("y ~ offset(z)", INCOMPLETE_DATA).fit()
    assert_allclose(result.params, -0.5)
    assert_allclose(result.update(". ~ . - offset(z)").params, 0.5)


DAYS = pd.date_range("2020-01-01", periods=40, freq="1447min")


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        *(
            (DAYS.strftime(style), "holds dates")
            for style in (
                "%d%b%Y",
                "%d-%b-%y",
                "%B %d, %Y",
                "%m/%d/%Y %I:%M %p",
                "%H:%M:%S",
                "%H:%M",
            )
        ),
        ([f"{60 + i / 4} kg" for i in range(40)], "mostly numbers.*kg"),
    ],
)
def test_dates_and_measurements_stored_as_text_are_rejected(labels, message):
    with pytest.raises(DataError, match=message):
        LinearML.from_formula("y ~ t", {"y": np.arange(40), "t": list(labels)})


@pytest.mark.parametrize(
    "labels",
    [
        ["10 mg", "20 mg"],
        ["8:30", "9:30"],
        ["May", "June"],
        [f"{1990 + i // 4}Q{i % 4 + 1}" for i in range(40)],
    ],
)
def test_doses_and_periods_are_factors(labels):
    data = {"y": np.arange(2 * len(labels)), "t": 2 * labels}
    assert len(LinearML.from_formula("y ~ t", data).fit().params) == len(labels)


@pytest.mark.parametrize("unit", [1e200, 1e-200])
def test_response_whose_squares_overflow_or_underflow_is_rejected(unit):
    with pytest.raises(DataError, match=r"response y.*Change their units"):
        fit_mean(np.array([1, 2, 4]) * unit)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"event": np.array([0, 1])}, "event must be one value of y"),
        ({"event": pd.NA}, "event must be one value of y"),
        ({"trials": 5}, r"trials is the number 5.*np\.full\(6, 5\)"),
        ({"offset": 0.5}, "offset is the number 0.5"),
    ],
)
def test_error_names_option_with_wrong_shape(options, message):
    with pytest.raises(DataError, match=message):
        Logit.from_formula("y ~ 1", INCOMPLETE_DATA, **options)


def test_renaming_input_index_does_not_mutate_result():
    data = INCOMPLETE_DATA.copy()
    result = Logit.from_formula("y ~ 1", data).fit()
    data.index.name = "id"
    assert result.fittedvalues.index.name is None


def test_save_error_names_requested_path(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"result\.json"):
        fit_mean([1, 2, 4]).save(tmp_path / "absent" / "result.json")
