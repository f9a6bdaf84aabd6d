"""The contract of every likelihood. Add a new one to `CASES` in cases.py."""

from dataclasses import replace
from functools import cache, partial
from itertools import combinations_with_replacement

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mlreg
from mlreg.compute import blocks
from mlreg.likelihoods.base import Likelihood
from mlreg.likelihoods.count import NegativeBinomialLikelihood
from mlreg.likelihoods.function import FrameRows
from mlreg.likelihoods.links import LINKS, Link
from tests.likelihoods.cases import CASES, DATA, compute_negative_binomial_loglike

parametrize_cases = pytest.mark.parametrize("name", CASES)


@cache
def fit_case(name):
    return CASES[name].build_model(DATA).fit()


def get_fitted_arguments(name):
    """Return the likelihood, the response and the fitted linear predictors."""
    solution = fit_case(name)._state.solution
    (block,) = solution.working_problem.rows.blocks
    predictors = solution.working_problem.compute_predictors(
        solution.point.params, block
    )
    return solution.working_problem.likelihood, block.y, predictors


def select_row(values, row):
    return values[..., row] if np.ndim(values) else values


def list_pairs(count):
    return list(combinations_with_replacement(range(count), 2))


def stack_derivatives(derivatives, row_count):
    """Stack the value, the scores and the information along the first axis."""
    value, score, information = derivatives
    stacked = [
        value,
        *score,
        *(information.get(ij, 0) for ij in list_pairs(len(score))),
    ]
    return np.array([np.broadcast_to(values, row_count) for values in stacked])


def differentiate_exactly(function, predictors):
    """Return `stack_derivatives` for one row, by finite differences in 100 digits."""
    with mp.workdps(100):
        step, point = mp.mpf(2) ** -90, [mp.mpf(float(x)) for x in predictors]

        @cache
        def evaluate_shifted(*shifted_indices):
            return function(
                *(x + step * shifted_indices.count(i) for i, x in enumerate(point))
            )

        score = [
            (evaluate_shifted(i) - evaluate_shifted()) / step for i in range(len(point))
        ]
        information = [
            (
                evaluate_shifted(i)
                + evaluate_shifted(j)
                - evaluate_shifted(i, j)
                - evaluate_shifted()
            )
            / step**2
            for i, j in list_pairs(len(point))
        ]
        return np.array([evaluate_shifted(), *score, *information], float)


def differentiate_row_exactly(name, y, predictors, row):
    response = np.asarray(select_row(y, row)).tolist()
    loglike = partial(CASES[name].compute_loglike, response)
    return differentiate_exactly(
        loglike, [select_row(values, row) for values in predictors]
    )


def select_test_rows(y):
    """Return a row with each of the first few values of the response, and the last."""
    first = np.unique(np.atleast_2d(y)[0], return_index=True)[1]
    return np.unique([*first[:3], first[-1]])


def generate_subclasses(parent):
    for child in parent.__subclasses__():
        if child.__module__.startswith("mlreg."):
            yield child
            yield from generate_subclasses(child)


def test_cases_cover_every_likelihood_and_link():
    likelihoods = [get_fitted_arguments(name)[0] for name in CASES]
    concrete_classes = {
        cls for cls in generate_subclasses(Likelihood) if "loglike" in vars(cls)
    }
    assert concrete_classes == set(map(type, likelihoods))
    links = [item.latent_link for item in likelihoods if item.latent_link]
    assert set(generate_subclasses(Link)) == set(map(type, links))
    assert set(LINKS.values()) <= set(links)


@parametrize_cases
def test_derivatives_match_finite_differences(name):
    likelihood, y, predictors = get_fitted_arguments(name)
    actual = stack_derivatives(
        likelihood.differentiate_loglike(y, predictors), len(DATA)
    )
    numerical = likelihood.differentiate_numerically(
        partial(likelihood.evaluate_loglike, y), predictors
    )
    assert_allclose(
        actual, stack_derivatives(numerical, len(DATA)), rtol=1e-6, atol=1e-6
    )


@parametrize_cases
def test_values_and_derivatives_match_mpmath(name):
    likelihood, y, predictors = get_fitted_arguments(name)
    actual = stack_derivatives(
        likelihood.differentiate_loglike(y, predictors), len(DATA)
    )
    for row in select_test_rows(y):
        expected = differentiate_row_exactly(name, y, predictors, row)
        assert_allclose(actual[:, row], expected, rtol=CASES[name].rtol, atol=1e-20)


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].tail_values])
def test_tails_match_mpmath(name):
    likelihood, y, predictors = get_fitted_arguments(name)
    for eta in CASES[name].tail_values:
        tail_predictors = [np.full(len(DATA), float(eta)), *predictors[1:]]
        with np.errstate(all="ignore"):
            actual = stack_derivatives(
                likelihood.differentiate_loglike(y, tail_predictors), len(DATA)
            )
            assert_allclose(
                likelihood.evaluate_loglike(y, tail_predictors), actual[0], rtol=1e-13
            )
        for row in select_test_rows(y):
            expected = differentiate_row_exactly(name, y, tail_predictors, row)
            # The reference derivatives have an error proportional to the value.
            atol = 1e-24 * abs(expected[0]) + 1e-300
            atol += 1e-14 * np.abs(expected[1:]).max() * CASES[name].has_cancellation
            assert_allclose(
                actual[:, row], expected, CASES[name].rtol, atol, err_msg=eta
            )


def test_probit_is_not_clipped():
    value = LINKS["probit"].compute_log_prob(1, np.array([-10.0]))
    assert value == pytest.approx(-53.23128515)


@pytest.mark.parametrize("alpha", [1e-14, 1e-8, 1e-3, 0.049, 0.051, 1e3])
def test_negative_binomial_is_accurate_for_any_alpha(alpha):
    y, predictors = np.array([0.0, 1, 7, 500]), [np.full(4, 2.0), np.log(alpha)]
    actual = stack_derivatives(
        NegativeBinomialLikelihood().differentiate_loglike(y, predictors), 4
    )
    for row, count in enumerate(y):
        expected = differentiate_exactly(
            partial(compute_negative_binomial_loglike, count), [2, predictors[1]]
        )
        assert_allclose(actual[:, row], expected, rtol=1e-9, atol=1e-12)


def get_quadrature_rule(name, y):
    """Return nodes and weights for integration over the support of the response."""
    nodes, weights = np.polynomial.legendre.leggauss(100)
    if "normal" in name:
        return 14 * nodes, 14 * weights
    if "tobit" in name:
        return [0, 2, *(1 + nodes)], [1, 1, *weights]
    if name in ("poisson", "negative binomial", "varying alpha"):
        return np.arange(600), np.ones(600)
    if name == "binary function":
        return [0, 1], [1, 1]
    values = np.unique(y, axis=-1).T
    return [value[..., None] for value in values], np.ones(len(values))


@pytest.mark.parametrize("name", [name for name in CASES if name != "function"])
def test_means_and_expected_information_are_expectations(name):
    likelihood, y, predictors = get_fitted_arguments(name)
    total = mean = square = information = 0
    for value, weight in zip(*get_quadrature_rule(name, y), strict=True):
        if isinstance(y, FrameRows):
            response = replace(y, outcomes=np.full(y.shape, value))
        else:
            response = np.zeros_like(y) + value
        stacked = stack_derivatives(
            likelihood.differentiate_loglike(response, predictors), len(DATA)
        )
        probability, outcome = (
            weight * np.exp(stacked[0]),
            likelihood.get_outcome(response)[0],
        )
        total, information = total + probability, information + probability * stacked
        mean, square = mean + probability * outcome, square + probability * outcome**2
    assert_allclose(total, 1, rtol=1e-8)
    eta, ancillary = likelihood.build_arguments(predictors)
    eta = eta if likelihood.n_predictors else y
    assert_allclose(likelihood.mean(eta, **ancillary), mean, rtol=1e-6, atol=1e-9)
    if likelihood.has_method("variance"):
        variance = likelihood.variance(eta, **ancillary) / likelihood.get_outcome(y)[1]
        assert_allclose(variance, square - mean**2, rtol=1e-5)
    actual = likelihood.expected_information(y, eta, **ancillary)
    for ij, expected in zip(
        list_pairs(len(predictors)), information[1 + len(predictors) :], strict=True
    ):
        if not (isinstance(likelihood, NegativeBinomialLikelihood) and ij == (1, 1)):
            assert_allclose(actual.get(ij, 0), expected, rtol=1e-6, atol=1e-6)


@parametrize_cases
def test_separated_row_has_zero_loglike_and_derivatives(name):
    likelihood, y, predictors = get_fitted_arguments(name)
    eta, ancillary = likelihood.build_arguments(predictors)
    escapes = likelihood.escapes(y, eta, **ancillary)
    if len(escapes) != 1:
        return  # The limit is defined only for a single direction of separation.
    is_separable = np.isfinite(escapes[0].room)
    tail_predictors = [
        np.where(is_separable, escapes[0].direction[0] * np.inf, eta),
        *predictors[1:],
    ]
    with np.errstate(all="ignore"):
        stacked = stack_derivatives(
            likelihood.differentiate_loglike(y, tail_predictors), len(DATA)
        )
        expected = likelihood.expected_information(y, tail_predictors[0], **ancillary)
        mean = likelihood.mean(tail_predictors[0], **ancillary)
    assert_allclose(stacked[:, is_separable], 0, atol=1e-13)
    assert_allclose(
        [values[is_separable] for values in expected.values()], 0, atol=1e-13
    )
    assert_allclose(
        mean[is_separable], likelihood.get_outcome(y)[0][is_separable], atol=1e-13
    )


def collect_statistics(result):
    errors = np.sqrt(np.diag(result.cov_params(full=True)))
    return np.r_[result.params, result.ancillary.estimate, errors, result.llf]


def assert_fits_close(actual, expected, name):
    rtol = CASES[name].rtol
    assert_allclose(
        collect_statistics(actual), collect_statistics(expected), rtol, rtol / 100
    )


@parametrize_cases
def test_score_is_zero_at_the_estimate(name):
    result = fit_case(name)
    params = np.r_[result.params, result.ancillary.estimate]
    score, hessian = result.model.score(params), result.model.hessian(params)
    assert -score @ np.linalg.solve(hessian, score) < 1e-15
    assert result.model.loglikeobs(params).sum() == pytest.approx(result.llf, rel=1e-12)


@parametrize_cases
def test_fit_is_invariant_to_row_order(name):
    assert_fits_close(
        CASES[name].build_model(DATA.sort_values("real")).fit(), fit_case(name), name
    )


@parametrize_cases
def test_freq_weights_equal_repeated_rows(name):
    weighted = CASES[name].build_model(DATA, freq_weights="w").fit()
    repeated = CASES[name].build_model(DATA.loc[DATA.index.repeat(DATA.w)]).fit()
    assert_fits_close(weighted, repeated, name)
    assert weighted.bic == pytest.approx(repeated.bic)


@parametrize_cases
def test_fit_is_invariant_to_block_size_and_thread_count(name, monkeypatch):
    expected, results = fit_case(name), []
    monkeypatch.setattr(blocks, "MAX_BLOCK_ROWS", 40)
    try:
        for thread_count in 1, 2:
            mlreg.set_threads(thread_count)
            results.append(CASES[name].build_model(DATA).fit())
    finally:
        mlreg.set_threads(None)
    assert_fits_close(results[0], expected, name)
    assert_allclose(*map(collect_statistics, results), rtol=1e-12)
