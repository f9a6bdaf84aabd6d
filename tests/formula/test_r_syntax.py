"""R's syntax and semantics in terms, subsets, weights and offsets."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
lazy from scipy.special import expit  # noqa: F401 (a formula calls it)

import mlreg
from mlreg import DataError, FormulaError, LinearML, Poisson
from mlreg.formula.function_table import FUNCTIONS
from mlreg.formula.inputs import read_new_data
from mlreg.formula.serialization import read_design_spec, write_design_spec
from mlreg.models.problem_builder import build_model_frame
from tests.support import load_dataset, load_reference

EXPECTED = load_reference("expressions")
DATA = pd.DataFrame(EXPECTED["frame"])
LABELLED = DATA.assign(
    region=pd.Categorical(np.resize(["North", "South", "West"], 30), ordered=True),
    age=pd.Categorical(np.resize(np.array([88, 89, "90 or older"], object), 30)),
    flag=DATA.u > 1,
    day=pd.date_range("2020-01-01", periods=30),
)


def split_frame(data):
    return pytest.importorskip("dask.dataframe").from_pandas(data, npartitions=4)


def get_selected_rows(subset, data=LABELLED, **options):
    return build_model_frame("y ~ 1", data, subset=subset, **options).index.tolist()


@pytest.mark.parametrize("digits", range(-1, 4))
def test_round_matches_r(digits):
    actual = FUNCTIONS["round"](EXPECTED["rounding"]["x"], digits)
    assert_array_equal(actual, EXPECTED["rounding"]["digits"][digits + 1])


@pytest.mark.parametrize(
    "comparison",
    [
        "region != 3",
        "region %in% c(1, 2)",
        "age == 90",
        "h == 1",
        "h > 1",
        "h == TRUE",
        "h == u",
        "flag == 'yes'",
        "flag %in% c('yes')",
        "u != 'high'",
        "u > '1'",
        "day == 2020",
        "day != 'soon'",
    ],
)
def test_comparison_across_types_is_rejected(comparison):
    with pytest.raises(DataError):
        get_selected_rows(comparison)
    with pytest.raises(DataError):
        build_model_frame(f"y ~ I(u * ({comparison}))", LABELLED)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ ifelse(u > 1, factor(h), 0)", "integer codes"),
        ("y ~ 0 + C(h, [[1, 0], [0, 1], [-1, -1]])", "a column for each level"),
        ("y ~ u + strata(h)", "Conditional likelihoods"),
        ("y ~ lag(u)", r"groupby.*shift"),
        ("y ~ s(u)", r"ns\(x, df\)"),
        ("y ~ u + cluster(h)", "cov_type='cluster'"),
        ("y ~ dplyr::lag(u)", "R package"),
        ("y ~ I(u * !b + 1)", "true or false"),
        ("y ~ I(u:k)", r"write a \* b"),
        ("y ~ u + (1 | h)", "conditional logit or a mixed model"),
    ],
)
def test_error_message_suggests_alternative(formula, message):
    with pytest.raises((DataError, FormulaError), match=message):
        build_model_frame(formula, DATA)


def test_lazy_import_in_the_callers_scope_is_resolved():
    actual = LinearML.from_formula("y ~ expit(u)", DATA).fit().params
    expected = LinearML.from_formula("y ~ I(1 / (1 + exp(-u)))", DATA).fit().params
    assert_allclose(actual, expected)


@pytest.mark.parametrize(
    "query",
    [
        "u > 1 and h != 'q'",
        "u > 1 & h == 'p' | u < 0.5",
        "1 < u <= 2",
        "h == ['p', 'q']",
        "h not in @labels",
        "u > u.mean()",
        "u > @cutoff * 2",
        "@mask and u > 1",
        "@frame.u > 1",
        "k in u.round()",
        "index < 10",
        "day >= '2020-01-20' or day.dt.day == 2",
        "day > @start",
        "day in ['2020-01-02']",
        "region > 'North'",
        "~g.str.contains('a', na=False)",
        "~h.duplicated()",
        "u.between(1, 2)",
        "arctan(u) > 1",
        "x.where(x > 0, 0) == 0",
        "region.where(u > 1, 'North') > 'North'",
        "h == ('p', 'q')",
        "u > u.iloc[0]",
        "flag",
    ],
)
@pytest.mark.filterwarnings("ignore:The behavior of 'isin'")
def test_subset_matches_pandas_query(query):
    names = {"labels": ["p"], "cutoff": 0.6, "mask": (DATA.y > 0)[::-1], "frame": DATA}
    names["start"] = pd.Timestamp("2020-01-05")
    expected = LABELLED.query(query, local_dict=names, engine="python").index.tolist()
    if "['2020" in query:  # pandas does not parse the text.
        expected = [1]
    assert get_selected_rows(query, namespace=names) == expected


def test_subset_supports_dotted_names_large_ids_and_int8():
    ids = 2**53 + np.arange(30)
    data = DATA.assign(**{"Sepal.Length": DATA.u, "id": ids, "n": np.int8(100)})
    assert get_selected_rows("Sepal.Length > 1", data) == [*np.flatnonzero(DATA.u > 1)]
    assert get_selected_rows(f"id == {2**53 + 1}", data) == [1]
    assert len(get_selected_rows("n + n > 0", data)) == 30


def test_subset_ignores_an_unused_struct():
    data = pl.DataFrame({"y": [1.0, 2.0, 4.0], "s": [{"a": 1, "b": 2}] * 3})
    assert get_selected_rows("y > 1", data) == [1, 2]


@pytest.mark.parametrize(
    "query",
    [
        "k in (u)",
        "k.isin((u))",
        "np.isin(k, u)",
        "k == [u]",
        "index < 10",
        "u > mean(u)",
        "u > u[0]",
        "u > np.mean(u)",
        "u > sum(u) / 30",
        "h.str.cat() == 'p'",
        "as.numeric(factor(h)) > 1",
        "u > @values",
    ],
)
def test_dask_subset_that_depends_on_other_rows_is_rejected(query):
    with pytest.raises(DataError, match="one partition at a time"):
        build_model_frame(
            "y ~ 1", split_frame(DATA), subset=query, namespace={"values": DATA.y}
        )


@pytest.mark.parametrize(
    "query",
    [
        "k %in% 1:2 | is.na(x)",
        "h.str[0] < 'q' & np.log(u) > 0",
        "k in @values",
        "k == @values",
    ],
)
def test_dask_subset_matches_memory(query):
    options = {"subset": query, "namespace": {"values": [0, 3]}}
    actual = LinearML.from_formula("y ~ u", split_frame(DATA), **options).fit()
    expected = LinearML.from_formula("y ~ u", DATA, **options).fit()
    assert_allclose(actual.params, expected.params)


@pytest.mark.parametrize("convert", [pd.DataFrame, split_frame])
def test_weight_and_offset_expressions_match_r(convert):
    options = {"var_weights": "1/z", "offset": "log(u + 1)"}
    result = LinearML.from_formula("y ~ u", convert(DATA), **options).fit()
    assert result.nobs == EXPECTED["weighted"]["nobs"]
    intercept, slope = EXPECTED["weighted"]["coefficients"]
    assert_allclose(result.params.iloc[:2], [intercept, slope])
    assert_allclose(result.predict({"u": [2.0]}), intercept + 2 * slope + np.log(3))
    assert_allclose(result.update(". ~ .").params, result.params)


def test_expressions_equal_columns_in_predictions(tmp_path):
    data = DATA.assign(w=1 / DATA.z)
    expected = LinearML.from_formula("y ~ u", data, var_weights="w").fit()
    LinearML.from_formula("y ~ u", data, var_weights="1/z").fit().save(tmp_path / "f")
    assert_allclose(
        mlreg.load(tmp_path / "f").get_prediction(DATA).summary_frame(),
        expected.get_prediction(data).summary_frame(),
    )
    insurance = load_dataset("insurance").assign(thousands=lambda d: d.Holders / 1000)
    actual, expected = (
        Poisson.from_formula("Claims ~ Age", insurance, exposure=exposure).fit()
        for exposure in ("Holders / 1000", "thousands")
    )
    assert_allclose(actual.predict(insurance), expected.predict(insurance))


@pytest.mark.parametrize(
    "text", ["z / mean(z)", "z / np", "z.rank()", "1 / zz", "open(h)"]
)
def test_weight_expression_must_be_rowwise(text):
    with pytest.raises(DataError, match=r"var_weights.*can't be evaluated"):
        LinearML.from_formula("y ~ u", DATA, var_weights=text)


def test_migration_preserves_version_1_rounding_and_text_order():
    data = pd.DataFrame({"y": 0.0, "x": [0.15, 0.35, 1.0], "g": ["a", "B", "c"]})
    formula = "y ~ 0 + round(x, digits=1) + I((g < 'a') + center(x))"
    spec = build_model_frame(formula, data).design_specs[""]
    saved = write_design_spec(spec)
    for component in saved["components"]:
        del component["float32_columns"]
    spec = read_design_spec(json.loads(json.dumps(saved)), version=1)
    variables = build_model_frame(formula, data).variables
    expected = [np.round(data.x, 1), (data.g < "a") + data.x - data.x.mean()]
    for version in (spec, read_design_spec(write_design_spec(spec))):
        assert_allclose(version.build_matrix(variables, 3).to_dense(), expected)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("'B' < Q('g') <= 'a'", [1, 0, 0]),
        ("ifelse(Q('x') > 0, Q('g'), 'a') < 'a'", [0, 1, 0]),
        ("Q('g') != 1", [1, 1, 1]),
        ("Q('x') > 0.1", [1, 1, 1]),  # The float32 0.1 is greater than the float64.
    ],
)
def test_migration_preserves_version_1_comparison(source, expected):
    data = pd.DataFrame({"y": 0.0, "x": np.float32([0.1, 1, 2]), "g": ["a", "B", "c"]})
    saved = write_design_spec(
        build_model_frame("y ~ 0 + I(x * (g == 'a'))", data).design_specs[""]
    )
    saved["components"][0]["source"] = f"({source}) + 0"
    spec = read_design_spec(json.loads(json.dumps(saved)), version=1)
    for version in (spec, read_design_spec(write_design_spec(spec))):
        variables = read_new_data({"": version}, data).variables
        assert_array_equal(version.build_matrix(variables, 3).to_dense(), [expected])
