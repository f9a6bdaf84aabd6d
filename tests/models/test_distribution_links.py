"""The newer distribution objects of scipy.stats as the link of a binary model."""

import pytest
from numpy.testing import assert_allclose
from scipy import stats

import mlreg

MROZ = mlreg.datasets.load("mroz")
NAMED_LINKS = [
    (stats.Normal(), "probit"),
    (stats.Logistic(), "logit"),
    (stats.Normal(mu=1, sigma=2), stats.norm(1, 2)),
    (stats.Uniform(a=-1, b=3), stats.uniform(-1, 4)),
]
DERIVED_LINKS = [
    (2 * stats.Normal() + 1, stats.norm(1, 2)),
    (stats.make_distribution(stats.t)(df=4), stats.t(4)),
    (stats.Mixture([stats.Normal(), stats.Normal()]), "probit"),
]


def fit_with_link(link):
    return mlreg.BinaryChoice.from_formula("inlf ~ educ + age", MROZ, link=link).fit()


@pytest.mark.parametrize(("link", "equivalent"), NAMED_LINKS + DERIVED_LINKS)
def test_fit_matches_equivalent_link(link, equivalent):
    actual, expected = fit_with_link(link), fit_with_link(equivalent)
    assert_allclose(actual.params, expected.params, rtol=1e-8)
    assert_allclose(actual.bse, expected.bse, rtol=1e-7)
    assert_allclose(actual.predict(MROZ), expected.predict(MROZ), rtol=1e-8)


@pytest.mark.parametrize("link", [link for link, _ in NAMED_LINKS])
def test_named_distribution_is_saved(link, tmp_path):
    result = fit_with_link(link)
    result.save(tmp_path / "fit.json")
    assert mlreg.load(tmp_path / "fit.json").predict(MROZ).equals(result.predict(MROZ))


def test_saving_unnamed_distribution_raises(tmp_path):
    with pytest.raises(mlreg.MLRegError, match="link can be saved only"):
        fit_with_link(DERIVED_LINKS[-1][0]).save(tmp_path / "fit.json")


@pytest.mark.parametrize(
    ("link", "message"),
    [
        (stats.Binomial(n=3, p=0.2), "continuous distribution"),
        (stats.Normal, "continuous distribution"),
        (stats.Normal(mu=[0, 1], sigma=1), "one valid value"),
        (stats.Normal(mu=0, sigma=-1), "one valid value"),
    ],
)
def test_invalid_distribution_raises(link, message):
    with pytest.raises(mlreg.MLRegError, match=message):
        fit_with_link(link)
