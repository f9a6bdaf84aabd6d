"""If no finite estimate exists, a fit returns its limit or raises an error."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from mlreg import (
    BinaryChoice,
    ConvergenceError,
    DataError,
    Likelihood,
    LinearML,
    MLModel,
    MNLogit,
    NegativeBinomial,
    OrderedLogit,
    OrderedProbit,
    Poisson,
    Probit,
    SeparationError,
    SeparationWarning,
    Tobit,
)
from tests.likelihoods.cases import DATA

IS_LEVEL_C = DATA.g == "c"


def replace_in_level_c(column, value):
    """Return the data with a response replaced in level c."""
    return DATA.assign(**{column: DATA[column].mask(IS_LEVEL_C, value)})


class UserLogit(Likelihood):
    def loglike(self, y, eta):
        return special.log_expit((2 * y - 1) * eta)


class StudentT(Likelihood):
    ancillary = {"scale": "positive", "df": "positive"}  # noqa: RUF012

    def loglike(self, y, eta, scale, df):
        kernel = (df + 1) / 2 * np.log1p(((y - eta) / scale) ** 2 / df)
        return -np.log(scale * np.sqrt(df)) - special.betaln(df / 2, 0.5) - kernel


class ZeroInflated(Likelihood):
    ancillary = {"zero_fraction": "unit"}  # noqa: RUF012

    def loglike(self, y, eta, zero_fraction):
        poisson = np.exp(y * eta - np.exp(eta) - special.gammaln(y + 1))
        return np.log(zero_fraction * (y == 0) + (1 - zero_fraction) * poisson)


@pytest.mark.parametrize(
    ("model", "column", "value", "options"),
    [
        (Poisson, "count", 0, {}),
        (NegativeBinomial, "count", 0, {}),
        (Tobit, "censored", 0, {"right": 2}),
        (Tobit, "censored", 2, {"right": 2}),
        (Probit, "event", 1, {"ancillary": {"scale": "~ z"}}),
        (BinaryChoice, "event", 1, {"link": "cloglog"}),
        (BinaryChoice, "event", 0, {"link": "cloglog"}),
        (BinaryChoice, "event", 1, {"link": "loglog"}),
        (BinaryChoice, "event", 0, {"link": "cauchit"}),
        (BinaryChoice, "event", 1, {"link": stats.t(3)}),
    ],
)
def test_separated_level_gives_limit(model, column, value, options):
    formula, data = f"{column} ~ x + g", replace_in_level_c(column, value)
    with pytest.warns(SeparationWarning, match=r"g\[T.c\]"):
        result = model.from_formula(formula, data, **options).fit()
    expected = model.from_formula(formula, data[~IS_LEVEL_C], **options).fit()
    assert result.params["g[T.c]"] == (np.inf if value else -np.inf)
    assert np.isnan(result.bse["g[T.c]"])
    assert_allclose(result.params[expected.params.index], expected.params, rtol=1e-7)
    assert_allclose(result.bse[expected.params.index], expected.bse, rtol=1e-7)
    assert result.llf == pytest.approx(expected.llf)
    assert (result.predict(data)[IS_LEVEL_C] == value).all()
    assert (result.resid_generalized[IS_LEVEL_C] == 0).all()
    if model is not Tobit:
        assert result.deviance == pytest.approx(expected.deviance)


@pytest.mark.parametrize("model", [OrderedLogit, OrderedProbit, MNLogit])
def test_categorical_separation_names_terms(model):
    with pytest.warns(SeparationWarning, match=rf" {IS_LEVEL_C.sum()} rows.*g\[T.c\]"):
        model.from_formula("grade ~ x + g", replace_in_level_c("grade", 3)).fit()
    with pytest.raises(SeparationError, match="'x'"):
        model.from_formula("y ~ x", DATA.assign(y=np.digitize(DATA.x, [-1, 1]))).fit()


def test_empty_cell_separates_multinomial_but_not_ordered():
    data = DATA[~(IS_LEVEL_C & (DATA.grade == 1))]
    with pytest.warns(SeparationWarning, match=r"of \(1, 'g\[T.c\]'\)\."):
        MNLogit.from_formula("grade ~ x + g", data).fit()
    assert (OrderedLogit.from_formula("grade ~ x + g", data).fit().bse < 1).all()


@pytest.mark.parametrize("model", [Poisson, NegativeBinomial, Tobit])
def test_all_zero_response_raises(model):
    with pytest.raises(SeparationError, match="in every row"):
        model.from_formula("y ~ x", DATA.assign(y=0)).fit()


@pytest.mark.parametrize(
    ("model", "options", "name"),
    [
        (NegativeBinomial, {}, "alpha"),
        (MLModel, {"likelihood": ZeroInflated()}, "zero_fraction"),
    ],
)
def test_no_overdispersion_gives_poisson_fit(model, options, name):
    result = model.from_formula("wins ~ x + g", DATA, **options).fit()
    poisson = Poisson.from_formula("wins ~ x + g", DATA).fit()
    assert result.ancillary.estimate[name] == 0
    assert result.ancillary.loc[name].drop("estimate").isna().all()
    assert_allclose(result.params, poisson.params, rtol=1e-7)
    assert_allclose(result.bse, poisson.bse, rtol=1e-6)
    assert result.llf == pytest.approx(poisson.llf, rel=1e-12)
    assert f"'{name}' is on its bound" in result.summary().as_text()


@pytest.mark.parametrize("seed", range(20))
def test_alpha_is_zero_if_and_only_if_score_at_zero_is_negative(seed):
    rng = np.random.default_rng(seed)
    row_count = 30_000 if seed < 4 else 100  # Large fits use a subsample.
    x = rng.normal(size=row_count)
    data = pd.DataFrame({"x": x, "y": rng.poisson(np.exp(1 + x / 2))})
    residuals = Poisson.from_formula("y ~ x", data).fit().resid_response
    alpha = NegativeBinomial.from_formula("y ~ x", data).fit().ancillary.estimate.item()
    assert (alpha > 0) == ((residuals**2 - data.y).sum() > 0)


def test_bound_is_inactive_in_constrained_fit():
    data = DATA.assign(y=np.exp(1.5 + DATA.x).round())
    full, null = (
        NegativeBinomial.from_formula(formula, data).fit()
        for formula in ("y ~ x", "y ~ 1")
    )
    assert full.ancillary.estimate.item() == 0 < null.ancillary.estimate.item()
    assert full.lr_test("x = 0").statistic == pytest.approx(2 * (full.llf - null.llf))


def compute_normal_loglike(data, mean, sd):
    return -0.5 * ((data.real - mean) / sd) ** 2 - np.log(sd)


@pytest.mark.parametrize(
    ("bounds", "active_bound"), [((1, None), 1), ((1, 9), 1), ((None, -1), -1)]
)
def test_function_parameter_stops_at_active_bound(bounds, active_bound):
    start, all_bounds = (
        {"mean": 2 * active_bound, "sd": 1},
        {"mean": bounds, "sd": (0, None)},
    )
    result = MLModel.from_function(
        compute_normal_loglike, DATA, start, all_bounds
    ).fit()
    sd = np.sqrt(((DATA.real - active_bound) ** 2).mean())
    assert result.params["mean"] == active_bound
    assert result.params["sd"] == pytest.approx(sd, rel=1e-8)
    assert_allclose(result.bse, [np.nan, sd / np.sqrt(2 * len(DATA))], rtol=1e-6)
    assert "'mean' is on its bound" in result.summary().as_text()


def test_function_can_start_on_inactive_bound():
    bounds = {"mean": (0, 1), "sd": (0, None)}
    result = MLModel.from_function(
        compute_normal_loglike, DATA, {"mean": 0, "sd": 0}, bounds
    ).fit()
    assert_allclose(result.params, [DATA.real.mean(), DATA.real.std(ddof=0)], rtol=1e-8)


@pytest.mark.parametrize(
    ("model", "formula", "data", "options", "name"),
    [
        (NegativeBinomial, "wins ~ x", DATA, {"ancillary": {"alpha": "~ g"}}, "alpha"),
        (Tobit, "pmax(x, 0) ~ x", DATA, {}, "sigma"),
        (
            Tobit,
            "censored ~ x",
            replace_in_level_c("censored", 0),
            {"ancillary": {"sigma": "~ g"}},
            "sigma",
        ),
        (
            LinearML,
            "real ~ g",
            replace_in_level_c("real", 3),
            {"ancillary": {"sigma2": "~ g"}},
            "sigma2",
        ),
        (LinearML, "I(2 * x) ~ x", DATA, {"ancillary": {"sigma2": "~ g"}}, "sigma2"),
        (
            Probit,
            "event ~ x",
            replace_in_level_c("event", 1 * (DATA.x > 0)),
            {"ancillary": {"scale": "~ g"}},
            "scale",
        ),
        (
            MLModel,
            "wins ~ x",
            DATA.assign(wins=DATA.index % 5),
            {"likelihood": StudentT()},
            "df",
        ),
        (MLModel, "I(1 * (x > 0)) ~ x", DATA, {"likelihood": UserLogit()}, "x"),
        (
            MLModel,
            "event ~ x + g",
            replace_in_level_c("event", 1),
            {"likelihood": UserLogit()},
            "g.T.c",
        ),
    ],
)
def test_divergence_error_names_parameter(model, formula, data, options, name):
    with pytest.raises(ConvergenceError, match=f"'{name}"):
        model.from_formula(formula, data, **options).fit()


@pytest.mark.parametrize("cdf", [special.expit, special.ndtr])
def test_binary_function_on_separated_data_raises(cdf):
    def compute_probability(data, a, b, c):
        return cdf(design @ [a, b, c])

    design = np.column_stack([np.ones(len(DATA)), DATA.x, IS_LEVEL_C])
    data, start = replace_in_level_c("event", 1), dict.fromkeys("abc", 0)
    with pytest.raises(ConvergenceError, match="no finite estimate of 'c':"):
        BinaryChoice.from_function(compute_probability, data, "event", start).fit()


@pytest.mark.parametrize(
    "term", ["I(z + 100)", "I(z + 2000)", "I(z + 1.7e9)", "g:I(z + 1.7e9)"]
)
def test_uncentred_scale_formula_raises(term):
    model = Probit.from_formula("event ~ x", DATA, ancillary={"scale": f"~ {term}"})
    with pytest.raises(DataError, match=r"I\(z \+ .*Centre"):
        model.fit()


def test_margins_are_invariant_to_shift_in_scale_formula():
    centred, shifted = (
        Probit.from_formula("event ~ x", DATA, ancillary={"scale": f"~ {term}"})
        .fit(maxiter=2000)
        .get_margeff()
        .summary_frame()
        for term in ("z", "I(z + 100)")
    )
    assert_allclose(shifted, centred, rtol=1e-5)
