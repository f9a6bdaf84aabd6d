"""The terms of a model, and the LR, Wald and LM statistics of each term."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mlreg._typing import Bools
from mlreg.estimation.constrained import fit_without_columns, maximize_without_columns
from mlreg.estimation.problem import ParameterLayout
from mlreg.estimation.solution import Solution
from mlreg.formula.model_spec import MAIN_KEY, ModelSpec
from mlreg.inference.constraints import (
    Constraint,
    check_dispersion,
    compute_constraint_wald_statistic,
)
from mlreg.inference.covariance import Covariance
from mlreg.inference.goodness_of_fit import compute_lr_statistic, is_loglike_lower
from mlreg.inference.likelihood_tests import (
    compute_constrained_loglike,
    compute_constraint_lr_statistic,
    compute_score_statistic,
)


class ModelTerm(NamedTuple):
    """A term of the formula `key`, with its parameters' indices in all predictors."""

    name: str
    key: str
    factors: frozenset[str]
    indices: list[int]

    def has_marginal_term(self, other: ModelTerm) -> bool:
        """Return whether `other` is marginal to this term, as ``a`` is to ``a:b``."""
        return self.key == other.key and other.factors < self.factors


def list_model_terms(model_spec: ModelSpec, layout: ParameterLayout) -> list[ModelTerm]:
    """List the terms, with intercepts. Ancillary terms have a prefix: ``sigma2:z``."""
    terms: dict[str, ModelTerm] = {}
    for key, param_slice in zip(model_spec.predictor_keys, layout.slices, strict=True):
        design_spec = model_spec.design_specs.get(key)
        for term in design_spec.terms if design_spec else ():
            name = term.name if key == MAIN_KEY else f"{key}:{term.name}"
            terms.setdefault(name, ModelTerm(name, key, term.expression_names, []))
            terms[name].indices.extend(
                range(param_slice.start, param_slice.stop)[term.columns]
            )
    return [term for term in terms.values() if term.indices]


def find_droppable_terms(terms: Sequence[ModelTerm]) -> Iterator[ModelTerm]:
    """Yield the terms that are not marginal to any interaction."""
    interactions = [term for term in terms if len(term.factors) > 1]
    for term in terms:
        if not any(other.has_marginal_term(term) for other in interactions):
            yield term


def create_term_mask(terms: Sequence[ModelTerm], parameter_count: int) -> Bools:
    """Return a mask of length `parameter_count` for the parameters of `terms`."""
    mask = np.zeros(parameter_count, bool)
    for term in terms:
        mask[term.indices] = True
    return mask


class TermTests:
    """χ² statistics of the `is_tested` parameters, given that `is_omitted` are zero."""

    def __init__(self, solution: Solution, covariance: Covariance) -> None:
        check_dispersion(solution.coefficients)
        self._solution, self._covariance = solution, covariance
        self._loglike_cache: dict[bytes, float] = {}

    def compute_df(self, is_tested: Bools, is_omitted: Bools) -> int:
        """Return the rank that the tested parameters add."""
        if not self._solution.coefficients.is_aliased.any():
            return int(is_tested.sum())
        joint_df = self._build_constraint(is_tested | is_omitted).df
        return joint_df - self._build_constraint(is_omitted).df

    def compute_lr_statistic(self, is_tested: Bools, is_omitted: Bools) -> float:
        """Return the LR statistic. Raise an error if a refit exceeds the full fit."""
        masks = is_omitted, is_tested | is_omitted
        loglikes = [self._compute_restricted_loglike(mask) for mask in masks]
        for mask, loglike in zip(masks, loglikes, strict=True):
            if is_loglike_lower(self._solution.point.value, loglike):
                constraint = self._build_constraint(mask)
                compute_constraint_lr_statistic(self._solution, constraint, loglike)
        return compute_lr_statistic(loglikes[0], loglikes[1])

    def compute_wald_statistic(self, is_tested: Bools, is_omitted: Bools) -> float:
        """Return the joint Wald statistic, minus that of the omitted parameters."""
        joint_statistic = self._compute_joint_wald_statistic(is_tested | is_omitted)
        return max(
            joint_statistic - self._compute_joint_wald_statistic(is_omitted), 0.0
        )

    def compute_score_statistic(self, is_tested: Bools, is_omitted: Bools) -> float:
        """Return the LM statistic in the model without the omitted parameters."""
        fit = fit_without_columns(self._solution, is_omitted)
        constraint = Constraint.from_zero_mask(fit.coefficients, is_tested[~is_omitted])
        return compute_score_statistic(fit, self._covariance, constraint)

    def _compute_restricted_loglike(self, is_omitted: Bools) -> float:
        """Maximise the log-likelihood without `is_omitted`, with the full penalty."""
        solution, key, cache = self._solution, is_omitted.tobytes(), self._loglike_cache
        if key not in cache and solution.original_problem.penalty:
            constraint = self._build_constraint(is_omitted)
            cache[key] = compute_constrained_loglike(solution, constraint)
        elif key not in cache:
            cache[key] = maximize_without_columns(solution, is_omitted)
        return cache[key]

    def _build_constraint(self, is_zero: Bools) -> Constraint:
        return Constraint.from_zero_mask(self._solution.coefficients, is_zero)

    def _compute_joint_wald_statistic(self, is_zero: Bools) -> float:
        if not (constraint := self._build_constraint(is_zero)).df:
            return 0.0
        return compute_constraint_wald_statistic(
            self._solution.coefficients, self._covariance, constraint
        )
