"""Models of a binary response."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import compress
from typing import ClassVar

import numpy as np

from mlreg._typing import Floats, UserInput
from mlreg.errors import (
    ConvergenceError,
    DataError,
    FormulaError,
    MLRegError,
    SeparationError,
    check_option,
    format_values,
)
from mlreg.estimation.firth import add_firth_penalty
from mlreg.estimation.problem import Problem
from mlreg.estimation.start_params import regress_constant
from mlreg.formula.model_frame import InMemoryModelFrame, ModelFrame
from mlreg.formula.model_spec import MAIN_KEY
from mlreg.formula.terms import update_formula
from mlreg.likelihoods.binary import (
    BinaryLikelihood,
    ProportionLikelihood,
    ScaledBinaryLikelihood,
)
from mlreg.likelihoods.function import BinaryFunctionLikelihood
from mlreg.likelihoods.links import resolve_link
from mlreg.models.base import FunctionModel, MLModel
from mlreg.models.response import (
    ResponseEncoder,
    fit_binary_encoder,
    fit_binomial_encoder,
)
from mlreg.results.result import Result
from mlreg.results.subclasses import (
    BernoulliResult,
    BinaryFunctionResult,
    BinaryResult,
    LogitResult,
)

#: Scale terms this close to a constant cause slow or premature convergence.
_SCALE_TOLERANCE = 0.01
#: After a fit fails, scale terms this close to a constant are reported as the cause.
_SCALE_TOLERANCE_AFTER_FAILURE = 0.25


class BinaryChoice[R: Result = BinaryResult](MLModel[R]):
    """A binary response with P(y = 1) = F(x′β), for a distribution function F.

    Parameters
    ----------
    endog, exog, subset, missing, offset, freq_weights, sampling_weights
        As for `MLModel`.
    link : str or distribution
        F: ``"logit"`` (the default), ``"probit"``, ``"cloglog"``, ``"loglog"``,
        ``"cauchit"``, or a continuous distribution such as ``scipy.stats.t(4)``.
    ancillary : mapping, optional
        ``{"scale": "~ z"}`` gives the heteroskedastic model F(x′β / exp(z′γ)).
    event : optional
        The response value that is encoded as 1. By default it is 1, True, "yes", or
        the second level of a Categorical.
    trials : str, Series or array, optional
        The number of trials, of which the response counts the successes. The response
        ``cbind(successes, failures)`` is equivalent.
    """

    _auxiliary_roles = (*MLModel._auxiliary_roles, "trials")
    _response_option_names: ClassVar[tuple[str, ...]] = ("event", "link")
    _result_class: ClassVar[type[Result]] = BinaryResult
    _no_intercept_keys = ("scale",)
    _link_name = "logit"

    @classmethod
    def from_function(
        cls,
        G: Callable[..., UserInput],
        data: UserInput,
        endog: UserInput,
        start: Mapping[str, float],
        bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
        **options: UserInput,
    ) -> MLModel[BinaryFunctionResult]:
        """Build a binary model from a function for P(y = 1).

        Parameters
        ----------
        G : callable
            ``G(data, **params)`` returns P(y = 1) for each row.
        endog : str, Series or array
            The response. Rows in which it is missing are dropped.
        data, start, bounds, **options
            As for ``MLModel.from_function``, and ``event`` and ``missing``.
        """
        if cls is not BinaryChoice:
            raise TypeError(
                f"{cls.__name__} has a fixed link. Call BinaryChoice.from_function."
            )
        missing = options.pop("missing", "drop")
        return BinaryFunctionModel(G, data, start, bounds, options, endog, missing)

    def _fit_response_encoder(
        self, frame: InMemoryModelFrame, event: object = None, link: object = None
    ) -> ResponseEncoder:
        cls = ScaledBinaryLikelihood if self._ancillary_formulas else BinaryLikelihood
        likelihood = cls(resolve_link(self._link_name if link is None else link))
        return fit_binomial_encoder(frame, likelihood, event)

    def _build_problem(self) -> Problem:
        rows, outcome = self._problem.rows, self._problem.likelihood.get_outcome
        has_success = rows.has_matching_row(lambda block: outcome(block.y)[0].max() > 0)
        has_failure = rows.has_matching_row(lambda block: outcome(block.y)[0].min() < 1)
        if not (has_success and has_failure):
            raise SeparationError(
                f"The response {self.endog_names} is constant: the event happens in "
                f"{'every' if has_success else 'no'} row, so the likelihood has no "
                "maximum. Bernoulli gives an interval for p, and Logit has "
                'fit(penalty="firth").'
            )
        if self._ancillary_formulas:
            _check_scale_identified(self._problem, _SCALE_TOLERANCE)
        return self._problem

    def _diagnose_failure(self, error: ConvergenceError, start: Floats | None) -> None:
        super()._diagnose_failure(error, start)
        if self._ancillary_formulas:
            _check_scale_identified(self._problem, _SCALE_TOLERANCE_AFTER_FAILURE)


class BinaryFunctionModel(FunctionModel[BinaryFunctionResult]):
    """The model that ``BinaryChoice.from_function`` builds."""

    _response_option_names = ("event",)
    _likelihood_class = BinaryFunctionLikelihood

    def _fit_response_encoder(
        self, frame: InMemoryModelFrame, event: object = None
    ) -> ResponseEncoder:
        return fit_binary_encoder(frame, self._likelihood, event)

    def _get_title(self, encoder: ResponseEncoder) -> str:
        return "BinaryChoice"


class Logit(BinaryChoice[LogitResult]):
    """Logistic regression: P(y = 1) = 1 / (1 + exp(−x′β)).

    It takes the options of `BinaryChoice`, except `link`. ``fit(penalty="firth")``
    gives Firth's estimate, which is finite under separation.

    Examples
    --------
    >>> mroz = mlreg.datasets.load("mroz")
    >>> Logit.from_formula("inlf ~ educ + kidslt6", mroz).fit().summary()
    """

    _response_option_names = ("event",)
    _fit_option_names = ("penalty",)
    _result_class = LogitResult

    def _build_problem(self, penalty: str | None = None) -> Problem:
        check_option("penalty", penalty, (None, "firth"))
        if penalty is None:
            return super()._build_problem()
        if self._ancillary_formulas:
            raise MLRegError('penalty="firth" requires a logit with no scale formula.')
        return replace(self._problem, penalty=add_firth_penalty)


class Probit(BinaryChoice[BinaryResult]):
    """Probit regression: P(y = 1) = Φ(x′β).

    It takes the options of `BinaryChoice`, except `link`.
    """

    _response_option_names = ("event",)
    _link_name = "probit"


def _check_scale_identified(problem: Problem, tolerance: float) -> None:
    """Raise if the scale's terms reproduce the constant 1 to within `tolerance`."""
    rows, coefficients = problem.rows, regress_constant(problem, 1)[0]
    if rows.has_matching_row(
        lambda block: np.any(abs(block.designs[1].dot(coefficients) - 1) > tolerance)
    ):
        return
    column_sums = rows.map_reduce(lambda block: block.designs[1].transpose_dot(1.0))
    contributions = np.abs(coefficients * column_sums)
    is_involved = contributions > 0.01 * contributions.max()
    names = format_values(compress(problem.layout.names[1], is_involved))
    raise DataError(
        f"The scale terms {names} are far from 0 and nearly constant. β is defined "
        "where they are 0, so it is not identified. Centre such a column, as in "
        "center(x) or poly(x, 2), or remove it if it is constant."
    )


class Bernoulli(MLModel[BernoulliResult]):
    """The probability of an event, estimated as p = Σy / n.

    The formula ``"y ~ 1"`` gives one p, and ``"y ~ g"`` one for each value of g.

    Parameters
    ----------
    endog, subset, missing, freq_weights, sampling_weights, event, trials
        As for `BinaryChoice`.
    """

    _auxiliary_roles = ("freq_weights", "sampling_weights", "trials")
    _response_option_names = ("event",)

    def __init__(self, endog: UserInput, **options: UserInput) -> None:
        super().__init__(endog, None, **options)

    def _build_model_frame(
        self, formula: str, data: UserInput, **arguments: UserInput
    ) -> ModelFrame:
        frame = super()._build_model_frame(formula, data, **arguments)
        spec = frame.design_specs[MAIN_KEY]
        terms = [term for term in spec.terms if term.expression_names]
        expression_count = sum(len(term.expression_names) for term in terms)
        if expression_count > 1 or spec.offsets or not spec.terms:
            raise FormulaError(
                f"Bernoulli takes 'y ~ 1' or 'y ~ g', not {formula!r}. To group by "
                "several columns, write 'y ~ interaction(g, h)'; for regressors, use "
                "Logit."
            )
        if not terms:
            return frame
        expanded = str(frame.expanded_formula)
        cell_formula = update_formula(expanded, f". ~ 0 + C({terms[0].text})")
        frame = super()._build_model_frame(cell_formula, data, **arguments)
        return replace(frame, formula=formula, expanded_formula=expanded)

    def _fit_response_encoder(
        self, frame: InMemoryModelFrame, event: object = None
    ) -> ResponseEncoder:
        return fit_binomial_encoder(frame, ProportionLikelihood(), event)

    def _name_coefficients(self, encoder: ResponseEncoder) -> list[list[str]]:
        (term,) = self._model_frame.design_specs[MAIN_KEY].terms
        return [["p" + name.removeprefix(term.name) for name in self.exog_names]]
