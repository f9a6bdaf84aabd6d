"""Fitted means with their derivatives, and residuals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Self

import numpy as np

from mlreg._typing import Bools, Floats, RowValues
from mlreg.compute.blocks import Block
from mlreg.compute.design_matrix import DesignMatrix
from mlreg.errors import MLRegError
from mlreg.estimation.solution import Coefficients, Solution
from mlreg.likelihoods.base import Derivatives, Likelihood
from mlreg.likelihoods.outcomes import CategoricalLikelihood, LimitPredictors

#: The outputs that depend on each optional method of a likelihood.
_DEPENDENT_OUTPUTS = frozendict(
    mean="fitted values, predictions, residuals and marginal effects",
    variance="Pearson residuals and influence measures",
    deviance="the deviance and deviance residuals",
)


def call_likelihood_method(
    likelihood: Likelihood, method: str, /, *args: RowValues, **ancillary: RowValues
) -> RowValues:
    """Call an optional method of `likelihood`. Raise MLRegError if it is undefined."""
    class_name = type(likelihood).__name__
    if not likelihood.has_method(method):
        raise MLRegError(
            f"{class_name} does not define a {method} method, which is required for "
            f"{_DEPENDENT_OUTPUTS[method]}."
        )
    with np.errstate(all="ignore"):  # eta is infinite in a separated row.
        values = getattr(likelihood, method)(*args, **ancillary)
    if method == "mean" and likelihood.n_predictors:
        shape, eta_shape = np.shape(values), np.shape(args[0])
        if shape[-1:] != eta_shape[-1:]:
            raise MLRegError(
                f"{class_name}.mean must return a value for each row, but returned "
                f"shape {shape} for an eta of shape {eta_shape}."
            )
    return values


def compute_linear_predictor(solution: Solution, block: Block) -> RowValues:
    """Return x′β plus the offset."""
    _check_linear_predictor(solution.original_problem.likelihood)
    eta, _ = solution.compute_arguments(block)
    return np.asarray(eta) - solution.coefficients.centering_shift


def compute_fitted_mean(solution: Solution, block: Block) -> RowValues:
    """Return the fitted mean μ."""
    likelihood = solution.original_problem.likelihood
    eta, ancillary = solution.compute_arguments(block)
    return call_likelihood_method(likelihood, "mean", eta, **ancillary)


def compute_response_residuals(solution: Solution, block: Block) -> RowValues:
    """Return y − μ."""
    mean = compute_fitted_mean(solution, block)
    return solution.original_problem.likelihood.get_outcome(block.y)[0] - mean


def compute_pearson_residuals(solution: Solution, block: Block) -> RowValues:
    """Return (y − μ) √(trials / V(μ)), at a dispersion of 1."""
    likelihood = solution.original_problem.likelihood
    eta, ancillary = solution.reset_dispersion().compute_arguments(block)
    variance = call_likelihood_method(likelihood, "variance", eta, **ancillary)
    residuals = compute_response_residuals(solution, block)
    trials = likelihood.get_outcome(block.y)[1]
    return residuals * np.sqrt(trials / np.where(residuals == 0, 1, variance))


def compute_deviance(solution: Solution, block: Block) -> RowValues:
    """Return each row's deviance, at a dispersion of 1."""
    likelihood = solution.original_problem.likelihood
    eta, ancillary = solution.reset_dispersion().compute_arguments(block)
    return call_likelihood_method(likelihood, "deviance", block.y, eta, **ancillary)


def compute_deviance_residuals(solution: Solution, block: Block) -> RowValues:
    """Return the square root of each row's deviance, with the sign of its score."""
    magnitudes = np.sqrt(compute_deviance(solution, block))
    residuals = compute_response_residuals(solution, block)
    if residuals.ndim > 1:
        raise MLRegError(
            "resid_dev is undefined for multiple outcomes, where the residual has no "
            "sign. Use resid_pearson, which has a column for each outcome."
        )
    if solution.original_problem.likelihood.n_predictors:
        # Under censoring, the score and y − μ can differ in sign.
        residuals = compute_generalized_residuals(solution, block)
    return np.copysign(magnitudes, residuals)


def compute_generalized_residuals(solution: Solution, block: Block) -> RowValues:
    """Return the derivative of each row's log-likelihood with respect to x′β."""
    likelihood = solution.original_problem.likelihood
    _check_linear_predictor(likelihood)
    predictors = solution.coefficients.compute_predictors(block.designs, block.offsets)
    with np.errstate(all="ignore"):
        score = likelihood.differentiate_loglike(block.y, predictors, False).score
    eta_count = likelihood.n_predictors
    is_limit = isinstance(predictors, LimitPredictors)
    is_separated = not is_limit and np.isinf(predictors[:eta_count])
    residuals = np.where(is_separated, 0, score[:eta_count])
    return residuals[0] if eta_count == 1 else residuals


def _check_linear_predictor(likelihood: Likelihood) -> None:
    if not likelihood.n_predictors:
        raise MLRegError(
            "A model defined by a log-likelihood function has no linear predictor."
        )


def evaluate_mean(likelihood: Likelihood, predictors: Sequence[RowValues]) -> Floats:
    """Return the mean at `predictors`, with shape (outcomes, rows)."""
    with np.errstate(all="ignore"):
        eta, ancillary = likelihood.build_arguments(predictors)
    return np.atleast_2d(call_likelihood_method(likelihood, "mean", eta, **ancillary))


def differentiate_mean(
    likelihood: Likelihood, predictors: Sequence[RowValues], second_order: bool
) -> Derivatives:
    """Differentiate the mean with respect to `predictors`, numerically if necessary."""
    eta, ancillary = likelihood.build_arguments(predictors)
    derivatives = likelihood.mean_derivatives(eta, **ancillary)
    if derivatives is not None and (
        derivatives.information is not None or not second_order
    ):
        return derivatives
    mean_function = partial(evaluate_mean, likelihood)
    return likelihood.differentiate_numerically(mean_function, predictors, second_order)


@dataclass(frozen=True, eq=False)
class MeanDerivatives:
    """The mean μ and its derivatives with respect to the linear predictors η."""

    value: Floats  #: μ, with shape (outcomes, rows).
    gradient: Sequence[Floats]  #: ∂μ/∂ηᵢ for each i.
    #: ∂²μ/∂ηᵢ∂ηⱼ by (i, j), in both orders, if requested. An absent pair is zero.
    hessian: Mapping[tuple[int, int], Floats]
    predictors: list[RowValues]
    designs: tuple[DesignMatrix, ...]  #: The working design of each linear predictor.
    #: The rows in which η is infinite, so that the derivatives are zero. With
    #: `LimitPredictors` it has the shape of `value`, and marks probabilities 0 and 1.
    is_separated: Bools

    @classmethod
    def from_block(
        cls, coefficients: Coefficients, block: Block, second_order: bool = False
    ) -> Self:
        """Evaluate the mean on a block of the original designs."""
        likelihood = coefficients.layout.likelihood
        predictors = coefficients.compute_predictors(block.designs, block.offsets)
        # ∂μ/∂η is multiplied by 0 in separated rows, and by NaN where μ is undefined.
        multiplier = None
        with np.errstate(all="ignore"):
            if isinstance(predictors, LimitPredictors):
                assert isinstance(likelihood, CategoricalLikelihood)
                is_separated = ~predictors.support | (predictors.support.sum(0) == 1)
                result = likelihood.differentiate_limit_mean(predictors, second_order)
            elif len(coefficients.basis.null_vectors):
                eta = predictors[: likelihood.n_predictors]
                is_separated = np.asarray(np.isinf(eta).any(axis=0))
                finite_eta = np.where(np.isfinite(eta), eta, 0)
                finite_predictors = [*finite_eta, *predictors[len(eta) :]]
                result = differentiate_mean(likelihood, finite_predictors, second_order)
                result = result._replace(value=evaluate_mean(likelihood, predictors))
                multiplier = np.where(np.isfinite(result.value), ~is_separated, np.nan)
            else:
                is_separated = np.zeros(block.designs[0].row_count, bool)
                result = differentiate_mean(likelihood, predictors, second_order)
        value = np.atleast_2d(result.value)
        gradient = [np.broadcast_to(entry, value.shape) for entry in result.score]
        information = result.information if second_order else None
        hessian = {pair: -entry for pair, entry in (information or {}).items()}
        if multiplier is not None:
            gradient = [entry * multiplier for entry in gradient]
            hessian = {pair: entry * multiplier for pair, entry in hessian.items()}
        hessian |= {(j, i): entry for (i, j), entry in hessian.items()}
        designs = coefficients.transform_designs(block.designs)
        return cls(value, gradient, hessian, predictors, designs, is_separated)

    @classmethod
    def from_linear_predictors(cls, coefficients: Coefficients, block: Block) -> Self:
        """Treat each linear predictor as the mean of an outcome: an identity link."""
        predictors = coefficients.compute_predictors(block.designs, block.offsets)
        value = np.array(predictors[: coefficients.layout.likelihood.n_predictors])
        value -= coefficients.centering_shift
        unit_vectors = np.eye(len(predictors), len(value))[..., None]
        gradient = [np.broadcast_to(vector, value.shape) for vector in unit_vectors]
        designs = coefficients.transform_designs(block.designs, centred=False)
        return cls(value, gradient, {}, predictors, designs, np.isinf(value))

    def apply_log(self, second_order: bool) -> Self:
        """Return log μ, with gradient gᵢ = μᵢ / μ and Hessian μᵢⱼ / μ − gᵢ gⱼ."""
        gradient = [entry / self.value for entry in self.gradient]
        hessian = {
            (i, j): self.hessian.get((i, j), 0) / self.value - gradient[i] * gradient[j]
            for i, j in product(range(len(gradient) if second_order else 0), repeat=2)
        }
        value = np.log(self.value)
        return replace(self, value=value, gradient=gradient, hessian=hessian)

    def apply_chain_rule(self, derivatives: Sequence[Floats]) -> Floats:
        """Return the gradient Xᵢ′dᵢ, given derivatives dᵢ with respect to each ηᵢ."""
        design_pairs = zip(self.designs, derivatives, strict=True)
        return np.hstack(
            [design.transpose_dot(entry) for design, entry in design_pairs]
        )
