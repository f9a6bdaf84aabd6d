"""Value labels from Stata and SPSS, and labels that look identical."""

import io
import unicodedata

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_series_equal

import mlreg
from mlreg import DataError, LinearML, Logit, OrderedLogit, Poisson
from mlreg.errors import MLRegWarning

RNG = np.random.default_rng(0)
NUMBERS = pd.DataFrame(
    {
        "age": np.tile(np.arange(51, 91), 3),
        "rating": np.tile([1, 2, 3, 4], 30),
        "y": RNG.normal(size=120),
    }
)
COMPOSED = "Zürich"
DECOMPOSED = unicodedata.normalize("NFD", COMPOSED)
CITIES = pd.DataFrame(
    {
        "city": ["Bern"] * 6 + [COMPOSED] * 6 + ["Chur"] * 6 + [DECOMPOSED] * 6,
        "x": RNG.normal(size=24),
        "y": RNG.normal(size=24),
    }
)
NORMALIZED = CITIES.replace(DECOMPOSED, COMPOSED)


def read_labelled(**value_labels):
    buffer = io.BytesIO()
    NUMBERS.to_stata(buffer, write_index=False, value_labels=value_labels)
    return pd.read_stata(io.BytesIO(buffer.getvalue()))


LABELLED = read_labelled(age={90: "90 or older"}, rating={1: "low", 4: "high"})


@pytest.fixture(params=["pandas", "dask"])
def convert(request):
    if request.param == "pandas":
        return lambda frame: frame
    return lambda frame: dd.from_pandas(frame, npartitions=2)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ age",
        "y ~ rating",
        "y ~ log(age)",
        "y ~ I(age > 60)",
        "y ~ as.numeric(age)",
        "y ~ C(rating):age",
        "y ~ C(rating) + offset(age)",
        "age ~ y",
    ],
)
def test_partly_labelled_number_is_rejected(formula, convert):
    with pytest.raises(DataError, match=r"convert_categoricals=False.*C\("):
        LinearML.from_formula(formula, convert(LABELLED))


def test_labelled_number_is_rejected_if_no_label_occurs():
    with pytest.raises(DataError, match="convert_categoricals"):
        LinearML.from_formula("y ~ age", LABELLED[LABELLED.age != "90 or older"])
    with pytest.raises(DataError, match="convert_categoricals"):
        LinearML.from_formula("y ~ age", read_labelled(age={99: "refused"}))


def test_labelled_number_is_rejected_in_array_models():
    with pytest.raises(DataError, match="convert_categoricals"):
        LinearML(LABELLED.y, LABELLED[["age"]])
    with pytest.raises(DataError, match="convert_categoricals"):
        Poisson(LABELLED.age, LABELLED[["y"]])


@pytest.mark.parametrize("function", ["C", "factor"])
def test_explicit_factor_keeps_the_order_of_the_codes(function, convert, tmp_path):
    formula = f"y ~ {function}(rating)"
    actual = LinearML.from_formula(formula, convert(LABELLED)).fit()
    expected = LinearML.from_formula(formula, NUMBERS).fit()
    assert_allclose(actual.params, expected.params)
    actual.save(tmp_path / "result.json")
    loaded = mlreg.load(tmp_path / "result.json")
    assert_allclose(loaded.predict(LABELLED), expected.fittedvalues)


def test_explicit_factor_is_an_ordered_response(convert):
    actual = OrderedLogit.from_formula("C(rating) ~ y", convert(LABELLED)).fit()
    expected = OrderedLogit.from_formula("rating ~ y", NUMBERS).fit()
    assert_allclose(actual.params, expected.params)


@pytest.mark.parametrize("dtype", ["str", "category"])
@pytest.mark.parametrize(
    "term",
    [
        "city",
        f"C(city, Treatment('{DECOMPOSED}'))",
        f"relevel(city, '{DECOMPOSED}')",
        f"factor(city, levels=c('{DECOMPOSED}', 'Chur', 'Bern'))",
        f"I(city == '{DECOMPOSED}')",
    ],
)
def test_equivalent_text_is_one_level(term, dtype, convert):
    data = convert(CITIES).astype({"city": dtype})
    actual = LinearML.from_formula(f"y ~ {term}", data).fit()
    formula = unicodedata.normalize("NFC", f"y ~ {term}")
    expected = LinearML.from_formula(formula, NORMALIZED).fit()
    assert_allclose(actual.params, expected.params)
    assert_allclose(actual.predict(CITIES), expected.fittedvalues)


@pytest.mark.filterwarnings("ignore:With only . clusters")
def test_equivalent_text_is_one_cluster(convert):
    def compute_errors(data):
        model = LinearML.from_formula("y ~ x", data)
        return model.fit(cov_type="cluster", cov_kwds={"groups": "city"}).bse

    assert_series_equal(compute_errors(convert(CITIES)), compute_errors(NORMALIZED))


def test_event_matches_equivalent_text(convert):
    data = convert(CITIES[CITIES.city != "Chur"])
    result = Logit.from_formula("city ~ 1", data, event=DECOMPOSED).fit()
    assert_allclose(result.params, [np.log(12 / 6)])


@pytest.mark.parametrize(
    "confusable",
    ["New\xa0York", "New York\u200b", "\ufeffNew York", "New  York", "N\u0435w York"],
)
def test_confusable_labels_warn(confusable):
    data = {"g": ["New York", confusable, "Boston"] * 3, "y": np.arange(9.0)}
    with pytest.warns(MLRegWarning, match="look-alike") as caught:
        assert len(LinearML.from_formula("y ~ g", data).fit().params) == 3
    assert ascii(confusable) in str(caught[0].message)


@pytest.mark.parametrize(
    ("stored", "typed"), [(COMPOSED, DECOMPOSED), (DECOMPOSED, COMPOSED)]
)
def test_column_name_matches_equivalent_text(stored, typed):
    data = CITIES.rename(columns={"x": stored})
    actual = LinearML.from_formula(f"y ~ `{typed}`", data, offset=typed).fit()
    expected = LinearML.from_formula("y ~ x", CITIES, offset="x").fit()
    assert_allclose(actual.params, expected.params)
