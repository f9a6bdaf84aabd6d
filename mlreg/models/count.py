"""Regression of counts, with a log link."""

import numpy as np

from mlreg._typing import Floats
from mlreg.errors import SeparationError
from mlreg.estimation.problem import Problem
from mlreg.formula.model_frame import InMemoryModelFrame
from mlreg.likelihoods.count import NegativeBinomialLikelihood, PoissonLikelihood
from mlreg.models.base import MLModel
from mlreg.models.response import (
    COUNT_TOLERANCE,
    ResponseEncoder,
    check_response_rows,
    fit_numeric_encoder,
)
from mlreg.results.subclasses import CountResult


class CountEncoder(ResponseEncoder):
    """Encodes a non-negative response."""

    def encode_response(self, frame: InMemoryModelFrame) -> Floats:
        """Return the counts, which may be fractional."""
        y = super().encode_response(frame)
        check_response_rows(frame, y, y < 0, "must be a non-negative count")
        return y


class IntegerCountEncoder(CountEncoder):
    """Encodes a response of non-negative integers."""

    def encode_response(self, frame: InMemoryModelFrame) -> Floats:
        """Return the counts, rounded to integers."""
        y = super().encode_response(frame)
        counts = y.round()
        requirement = "must be integers (Poisson takes fractions; use exposure=)"
        check_response_rows(frame, y, np.abs(y - counts) > COUNT_TOLERANCE, requirement)
        return counts


class _CountModel(MLModel[CountResult]):
    _auxiliary_roles = (*MLModel._auxiliary_roles, "exposure")
    _response_option_names = ("event",)

    def _build_problem(self) -> Problem:
        if not self._problem.rows.has_matching_row(lambda block: block.y.any()):
            raise SeparationError(
                f"The response {self.endog_names} is zero in every row, so the "
                "likelihood has no maximum. Check the response and the subset."
            )
        return self._problem


class Poisson(_CountModel):
    """Poisson regression: a count with mean exp(x′β), and variance equal to it.

    A binary or fractional response is not Poisson, so with no exposure or offset
    its default covariance is ``"HC0"``. Then exp(β) is a ratio of risks, or of means.

    Parameters
    ----------
    endog, exog, subset, missing, offset, freq_weights, sampling_weights
        As for `MLModel`.
    exposure : str, Series or array, optional
        A multiplier of the mean, such as the time at risk. Its log is an offset.
    event : optional
        For a binary response, the value encoded as 1, as in `BinaryChoice`.
    """

    def _fit_response_encoder(
        self, frame: InMemoryModelFrame, event: object = None
    ) -> ResponseEncoder:
        return fit_numeric_encoder(frame, PoissonLikelihood(), event, CountEncoder)

    def _get_default_cov_type(self) -> str:
        rows = self._problem.rows
        if rows.prototype.offsets[0] is None:
            exceeds_one, has_fractions = rows.map_reduce(
                lambda block: (block.y.max() > 1, (block.y != block.y.round()).any())
            )
            if has_fractions or not exceeds_one:
                return "HC0"
        return super()._get_default_cov_type()


class NegativeBinomial(_CountModel):
    """Negative binomial regression: mean μ = exp(x′β), and variance μ + αμ².

    It takes the options of `Poisson`. ``alpha`` is 1/θ of R's ``glm.nb``, and may have
    a formula. If the counts are not overdispersed, it is 0 and the fit is Poisson.
    """

    def _fit_response_encoder(
        self, frame: InMemoryModelFrame, event: object = None
    ) -> ResponseEncoder:
        likelihood = NegativeBinomialLikelihood()
        return fit_numeric_encoder(frame, likelihood, event, IntegerCountEncoder)
