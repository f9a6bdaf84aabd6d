"""The linear and Tobit models."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np

from mlreg._typing import Floats
from mlreg.errors import ConvergenceError, MLRegError, SeparationError
from mlreg.estimation.problem import Problem
from mlreg.estimation.start_params import compute_start_params
from mlreg.formula.model_frame import InMemoryModelFrame
from mlreg.likelihoods.continuous import CensoredLikelihood, NormalLikelihood
from mlreg.models.base import MLModel
from mlreg.models.response import (
    ResponseEncoder,
    check_numeric_response,
    check_response_rows,
    fit_numeric_encoder,
)
from mlreg.results.result import Result
from mlreg.results.subclasses import CensoredResult, HeteroskedasticResult, LinearResult


class LinearML(MLModel[LinearResult | HeteroskedasticResult]):
    """A normal response with mean x′β and variance σ², estimated as RSS / n.

    ``fit(small_sample=True)`` gives R's ``lm`` inference: RSS / (n − k), t and F.

    Parameters
    ----------
    endog, exog, subset, missing, offset, freq_weights, sampling_weights
        As for `MLModel`.
    var_weights : str, Series or array, optional
        Each row has the variance σ² / weight, as with R's ``lm(weights=)``.
    ancillary : mapping, optional
        ``{"sigma2": "~ z"}`` makes log σ² linear in z.
    event : optional
        For a binary response, the value encoded as 1, as in `BinaryChoice`.
    """

    _auxiliary_roles = (*MLModel._auxiliary_roles, "var_weights")
    _response_option_names = ("event",)
    _fit_option_names = ("small_sample",)

    def _fit_response_encoder(
        self, frame: InMemoryModelFrame, event: object = None
    ) -> ResponseEncoder:
        return fit_numeric_encoder(frame, NormalLikelihood(), event)

    def _get_result_class(self) -> type[Result]:
        return HeteroskedasticResult if self._ancillary_formulas else LinearResult

    def _build_problem(self, small_sample: bool = False) -> Problem:
        if small_sample and self._ancillary_formulas:
            raise MLRegError("small_sample=True is undefined if sigma2 has a formula.")
        return self._problem

    def _diagnose_failure(self, error: ConvergenceError, start: Floats | None) -> None:
        with np.errstate(all="ignore"):
            is_perfect_fit = np.isneginf(compute_start_params(self._problem)).any()
        if is_perfect_fit:
            raise ConvergenceError(
                "The terms fit the response perfectly, so 'sigma2' is zero and its "
                "formula is not identified. Remove ancillary=."
            ) from None


@dataclass(frozen=True, eq=False, kw_only=True)
class CensoredEncoder(ResponseEncoder):
    """Encodes a response that must lie between `limits`."""

    limits: tuple[float, float]
    limits_text: str  # The user's arguments, for error messages.

    def encode_response(self, frame: InMemoryModelFrame) -> Floats:
        """Return the response, with censored values exactly at their limit."""
        y, (low, high) = super().encode_response(frame), self.limits
        if frame.has_float32_response:  # Its limits were rounded to float32.
            with np.errstate(over="ignore"):
                for limit in low, high:
                    y = np.where(y == np.float32(limit), limit, y)
        advice = "change the limits, or censor it with pmin and pmax"
        requirement = f"must lie between {self.limits_text} ({advice})"
        check_response_rows(frame, y, (y < low) | (y > high), requirement)
        return y


class Tobit(MLModel[CensoredResult]):
    """A latent normal x′β + σε, which is observed only between two limits.

    The coefficients are those of the latent response. Means and effects are those of
    the censored one. ``sigma`` may have a formula.

    Parameters
    ----------
    endog, exog, subset, missing, offset, freq_weights, sampling_weights
        As for `MLModel`.
    left, right : float or None
        The limits, by default 0 and None (no limit). A row at a limit is censored.
    """

    _response_option_names = ("left", "right")

    def _fit_response_encoder(
        self, frame: InMemoryModelFrame, left: object = 0.0, right: object = None
    ) -> ResponseEncoder:
        low = _parse_limit("left", left, -math.inf)
        high = _parse_limit("right", right, math.inf)
        if low >= high:
            raise MLRegError(f"left={left!r} must be less than right={right!r}.")
        check_numeric_response(frame)
        limits_text = f"left={left!r} and right={right!r}"
        likelihood = CensoredLikelihood(low, high)
        return CensoredEncoder(likelihood, limits=(low, high), limits_text=limits_text)

    def _build_problem(self) -> Problem:
        limits = self._problem.likelihood.censoring_limits or ()
        rows = self._problem.rows
        if not rows.has_matching_row(lambda block: not np.isin(block.y, limits).all()):
            raise SeparationError(
                f"The response {self.endog_names} is censored in every row, so the "
                "likelihood has no maximum. Check left and right, or use Probit."
            )
        return self._problem


def _parse_limit(name: str, value: object, default: float) -> float:
    if value is None:
        return default
    if not isinstance(value, Real) or math.isnan(value):
        raise MLRegError(f"{name} must be a real number or None, not {value!r}.")
    return float(value)
