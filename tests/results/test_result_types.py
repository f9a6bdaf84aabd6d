"""The class that `fit` returns. `mlreg/__main__.py` has mypy check it too."""

from typing import assert_type

import numpy as np

import mlreg
from mlreg import results
from mlreg.results.subclasses import LIKELIHOOD_REQUIREMENTS, select_result_class

BIRTHS = mlreg.datasets.load("birthwt")


def test_fit_returns_the_result_class_that_mypy_infers() -> None:
    logit = mlreg.Logit.from_formula("low ~ age", BIRTHS).fit()
    assert type(assert_type(logit, results.LogitResult)) is results.LogitResult
    probit = mlreg.Probit.from_formula("low ~ age", BIRTHS).fit()
    assert type(assert_type(probit, results.BinaryResult)) is results.BinaryResult
    choice = mlreg.BinaryChoice.from_formula("low ~ age", BIRTHS).fit()
    assert type(assert_type(choice, results.BinaryResult)) is results.BinaryResult
    rate = mlreg.Bernoulli.from_formula("low ~ 1", BIRTHS).fit()
    assert type(assert_type(rate, results.BernoulliResult)) is results.BernoulliResult
    poisson = mlreg.Poisson.from_formula("ftv ~ age", BIRTHS).fit()
    assert type(assert_type(poisson, results.CountResult)) is results.CountResult
    negbin = mlreg.NegativeBinomial.from_formula("ftv ~ age", BIRTHS).fit()
    assert type(assert_type(negbin, results.CountResult)) is results.CountResult
    tobit = mlreg.Tobit.from_formula("ftv ~ age", BIRTHS).fit()
    assert type(assert_type(tobit, results.CensoredResult)) is results.CensoredResult
    ordered = mlreg.OrderedLogit.from_formula("ptl ~ age", BIRTHS).fit()
    assert type(assert_type(ordered, results.Result)) is results.Result
    multinomial = mlreg.MNLogit.from_formula("race ~ age", BIRTHS).fit()
    assert type(assert_type(multinomial, results.Result)) is results.Result


def test_linear_result_class_depends_on_the_variance_formula() -> None:
    linear = mlreg.LinearML.from_formula("bwt ~ age", BIRTHS).fit()
    assert_type(linear, results.LinearResult | results.HeteroskedasticResult)
    assert type(linear) is results.LinearResult


def test_function_models_return_function_results() -> None:
    generic = mlreg.MLModel.from_function(
        lambda data, mean: -((data["age"] - mean) ** 2), BIRTHS, {"mean": 0.0}
    ).fit()
    assert type(assert_type(generic, results.FunctionResult)) is results.FunctionResult
    binary = mlreg.BinaryChoice.from_function(
        lambda data, p: np.full(len(data), p), BIRTHS, "low", {"p": 0.5}
    ).fit()
    assert_type(binary, results.BinaryFunctionResult)
    assert type(binary) is results.BinaryFunctionResult


def test_derived_results_keep_their_class() -> None:
    logit = mlreg.Logit.from_formula("low ~ age", BIRTHS).fit()
    for derived in logit.with_cov("HC0"), logit.update(". ~ . + lwt"), logit.step():
        assert type(assert_type(derived, results.LogitResult)) is results.LogitResult


def test_result_classes_are_direct_subclasses_with_unique_saved_names() -> None:
    classes = set(LIKELIHOOD_REQUIREMENTS)
    assert classes == {results.Result, *results.Result.__subclasses__()}
    assert all(len(cls.__mro__) <= 3 for cls in classes)
    assert len({cls._kind.saved_name for cls in classes}) == len(classes)


def test_count_likelihood_with_log_link_selects_count_result() -> None:
    class GeometricLikelihood(mlreg.Likelihood):
        response_type = "count"
        mean_link = "log"

    assert select_result_class(GeometricLikelihood()) is results.CountResult
    assert select_result_class(mlreg.Likelihood()) is results.Result
