"""Models of a response with several outcomes, ordered or unordered."""

from collections.abc import Hashable
from itertools import pairwise

from mlreg.errors import DataError, FormulaError, format_values, warn
from mlreg.formula.model_frame import InMemoryModelFrame
from mlreg.formula.model_spec import MAIN_KEY
from mlreg.frames.columns import round_to_float32_decimal
from mlreg.frames.factor import Factor, format_level, normalize_level
from mlreg.likelihoods.categorical import MultinomialLikelihood, OrderedLikelihood
from mlreg.likelihoods.links import LINKS
from mlreg.limits import MAX_OUTCOMES
from mlreg.models.base import MLModel
from mlreg.models.response import (
    CategoricalEncoder,
    ResponseEncoder,
    find_response_levels,
    get_single_response,
)

_ORDER_ADVICE = (
    "State the order with ordered(y, levels=c(...)) in the formula or with "
    "pd.Categorical(values, categories=[...], ordered=True), or use MNLogit."
)


class MNLogit(MLModel):
    """Multinomial logit: the log odds of each outcome against the first are x′β_j.

    ``params`` has a (level, name) index, and predictions have a column for each
    outcome. ``relevel(y, "b") ~ x`` selects another reference outcome.

    Parameters
    ----------
    endog, exog, subset, missing, freq_weights, sampling_weights
        As for `MLModel`.
    """

    _auxiliary_roles = ("freq_weights", "sampling_weights")
    _response_option_names = ()

    def _fit_response_encoder(self, frame: InMemoryModelFrame) -> ResponseEncoder:
        if any(spec.offsets for spec in frame.design_specs.values()):
            raise FormulaError(
                "MNLogit takes no offset, since each outcome has a linear predictor."
            )
        levels, outcomes = _find_outcomes(frame)
        likelihood = MultinomialLikelihood(len(outcomes))
        return CategoricalEncoder(likelihood, outcomes=outcomes, levels=levels)

    def _name_coefficients(self, encoder: ResponseEncoder) -> list[list[Hashable]]:
        levels = (encoder.outcomes or ())[1:]
        return [[(level, name) for name in self.exog_names] for level in levels]


class _OrderedModel(MLModel):
    _response_option_names = ()
    _link_name: str
    _no_intercept_keys = (MAIN_KEY,)

    def _fit_response_encoder(self, frame: InMemoryModelFrame) -> ResponseEncoder:
        column, name = get_single_response(frame), frame.response_name
        if isinstance(column, Factor) and not column.is_ordered:
            _check_level_order(column, name)
        levels, outcomes = _find_outcomes(frame)
        cuts = [f"{format_level(a)}|{format_level(b)}" for a, b in pairwise(outcomes)]
        likelihood = OrderedLikelihood(LINKS[self._link_name], cuts)
        return CategoricalEncoder(likelihood, outcomes=outcomes, levels=levels)


class OrderedLogit(_OrderedModel):
    """Proportional odds: P(y ≤ j) = F(cut_j − x′β), with F logistic, as R's ``polr``.

    The response is numeric, or a factor ordered by its levels. The cut-points replace
    the intercept, and are in ``ancillary``. Predictions have a column per outcome.

    Parameters
    ----------
    endog, exog, subset, missing, offset, freq_weights, sampling_weights
        As for `MLModel`.
    """

    _link_name = "logit"


class OrderedProbit(_OrderedModel):
    """The model of `OrderedLogit`, with F the standard normal distribution."""

    _link_name = "probit"


def _check_level_order(response: Factor, name: str) -> None:
    """Raise for strings, and warn if a factor's levels are in alphabetical order."""
    levels = response.categories or response.levels
    if not response.is_declared:
        raise DataError(
            f"The response {name} has the labels {format_values(levels)}, in no stated "
            f"order. {_ORDER_ADVICE}"
        )
    if all(isinstance(level, str) for level in levels):
        collated_levels = Factor(response.codes[:0], levels).sort_levels().levels
        if levels in (collated_levels, tuple(sorted(levels))):
            warn(
                f"The levels of the response {name} are taken in alphabetical order: "
                f"{format_values(levels)}. {_ORDER_ADVICE}"
            )


def _find_outcomes(frame: InMemoryModelFrame) -> tuple[tuple[Hashable, ...], ...]:
    """Return the values of the response that occur, and their labels."""
    factor, name = find_response_levels(frame), frame.response_name
    labels = factor.levels
    if frame.has_float32_response:  # So that a label is 0.2, not 0.20000000298.
        labels = tuple(map(normalize_level, round_to_float32_decimal(labels)))
    if not 2 <= len(labels) <= MAX_OUTCOMES:
        actual = f"1: {format_values(labels)}" if len(labels) == 1 else "more"
        raise DataError(
            f"The response {name} must have from 2 to {MAX_OUTCOMES} outcomes, but "
            f"has {actual}. Check the subset, or group the values with cut()."
        )
    if unobserved := [level for level in factor.categories if level not in labels]:
        dropped_text = format_values(unobserved)
        warn(f"Outcomes with no rows are dropped: {name} = {dropped_text}.")
    return factor.levels, labels
