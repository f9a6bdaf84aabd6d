"""A coefficient is found by any canonically equivalent spelling of its name."""

import unicodedata

import pytest
from numpy.testing import assert_allclose

from mlreg import LinearML, compare


@pytest.mark.parametrize("name_form", ["NFC", "NFD"])
@pytest.mark.parametrize("data_form", ["NFC", "NFD"])
def test_equivalent_name_selects_the_coefficient(data_form, name_form):
    city = unicodedata.normalize(data_form, "Zürich")
    data = {"y": [0, 2, 3, 5], "city": ["Bern", "Bern", city, city]}
    result = LinearML.from_formula("y ~ city", data).fit()
    name = unicodedata.normalize(name_form, "city[T.Zürich]")
    row = result.t_test(name).summary_frame().iloc[0]
    assert_allclose([row.estimate, row.std_error], [3, 1])  # σ² = 1, two rows each.
    assert_allclose(result.wald_test(name).statistic, 9)
    table = str(compare([result], keep=name, labels={name: "Largest city"}))
    assert "Largest city" in table
    assert "Intercept" not in table
