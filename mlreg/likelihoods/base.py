"""The likelihood interface, and the scales of ancillary parameters."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal, NamedTuple

import numpy as np
import scipy

from mlreg._typing import Floats, Predictors, RowValues, ValuesByName
from mlreg.errors import MLRegError
from mlreg.likelihoods.finite_differences import RowFunction, compute_finite_differences
from mlreg.likelihoods.links import Link

type Affine = tuple[float, float]  # A shift and a factor.
type ElementwiseFunction = Callable[[RowValues], RowValues]
#: Minus the second derivative in predictors ``(i, j)``, i ≤ j. An omitted pair is 0.
type Information = Mapping[tuple[int, int], RowValues]
type Bounds = Mapping[str, tuple[float, float]]
type ResponseType = Literal["continuous", "binary", "binomial", "count", "categorical"]

#: Each likelihood class that declares a `saved_name`, by that name.
SAVED_LIKELIHOODS: dict[str, type[Likelihood]] = {}


@dataclass(frozen=True)
class Scale:
    """A map from a linear predictor to a parameter, its derivatives and its inverse."""

    to_parameter: ElementwiseFunction
    first_derivative: ElementwiseFunction
    second_derivative: ElementwiseFunction
    to_predictor: ElementwiseFunction


# These are module-level functions so that they pickle, and so that scipy.special is
# imported only on first use.
def _apply_identity(x: RowValues) -> RowValues:
    return x


def _apply_expit(x: RowValues) -> RowValues:
    return scipy.special.expit(x)


def _apply_logit(p: RowValues) -> RowValues:
    return scipy.special.logit(p)


def _differentiate_expit(x: RowValues) -> RowValues:
    return _apply_expit(x) * _apply_expit(-x)


def _differentiate_expit_twice(x: RowValues) -> RowValues:
    return -_differentiate_expit(x) * np.tanh(x / 2)


SCALES = {
    "real": Scale(_apply_identity, np.ones_like, np.zeros_like, _apply_identity),
    "positive": Scale(np.exp, np.exp, np.exp, np.log),
    "unit": Scale(
        _apply_expit, _differentiate_expit, _differentiate_expit_twice, _apply_logit
    ),
}


class PredictorRange(NamedTuple):
    """The bounds of a linear predictor, and a scale that maps ℝ to their interior."""

    low: float
    high: float
    scale: Scale = SCALES["real"]

    @classmethod
    def from_bounds(cls, low: float, high: float) -> PredictorRange:
        """Return the range of a bounded parameter that has the identity link."""
        if math.isfinite(low) and math.isfinite(high):
            return cls(low, high, _create_affine_scale("unit", low, high - low, 1))
        if math.isfinite(low):
            return cls(low, high, _create_affine_scale("positive", low, 1, 1))
        if math.isfinite(high):
            return cls(low, high, _create_affine_scale("positive", high, -1, -1))
        return cls(low, high)

    @property
    def is_transformed(self) -> bool:
        """Whether `scale` differs from the identity."""
        return self.scale != SCALES["real"]


#: At ±800, exp and expit round to the parameter's bound while the predictor is finite.
_RANGES = {
    "positive": PredictorRange(-800.0, math.inf),
    "unit": PredictorRange(-800.0, 800.0),
}


def _create_affine_scale(base: str, shift: float, factor: float, sign: int) -> Scale:
    """Return the scale x ↦ ``shift + factor * SCALES[base].to_parameter(sign * x)``."""
    scale = SCALES[base]
    return Scale(
        partial(_apply_affine, scale.to_parameter, (shift, factor), (0, sign)),
        partial(_apply_affine, scale.first_derivative, (0, factor * sign), (0, sign)),
        partial(_apply_affine, scale.second_derivative, (0, factor), (0, sign)),
        partial(_apply_affine, scale.to_predictor, (0, sign), (shift, 1 / factor)),
    )


def _apply_affine(
    function: ElementwiseFunction, outer: Affine, inner: Affine, x: RowValues
) -> RowValues:
    (output_shift, output_factor), (input_shift, input_factor) = outer, inner
    return output_shift + output_factor * function(input_factor * (x - input_shift))


class Derivatives(NamedTuple):
    """Each row's log-likelihood, and its derivatives in the linear predictors.

    Attributes
    ----------
    value : ndarray
        The log-likelihood.
    score : sequence of ndarray
        The first derivative in each predictor: η, then those of the ancillary
        parameters (the log of a positive one, the logit of a unit one).
    information : mapping, optional
        Minus the second derivative for each pair of predictors ``(i, j)`` with i ≤ j.
        An omitted pair is zero. If it is None, all are computed numerically.
    """

    value: RowValues
    score: Sequence[RowValues]
    information: Information | None = None


class Escape(NamedTuple):
    """A direction of separation: a row's likelihood increases monotonically along it.

    Attributes
    ----------
    direction : mapping
        Maps the index of a linear predictor to its coefficient in the linear
        combination that must tend to +∞.
    room : ndarray
        The approximate maximum gain in each row's log-likelihood along `direction`. It
        is infinite for a row whose likelihood has a maximum at a finite value.
    """

    direction: Mapping[int, RowValues]
    room: RowValues


class Likelihood:
    """The log-likelihood of one row, as a function of linear predictors.

    A subclass must define `loglike`. The other methods are optional, and add speed or a
    feature. Each takes and returns one value per row, and never receives the design,
    the weights or the offsets. It may be called on several threads at once.

    The rest of the package reads the attributes, and never tests for a subclass.

    Attributes
    ----------
    ancillary : mapping
        The parameters other than β, each with its range: ``"real"``, ``"positive"`` or
        ``"unit"``. The methods receive them by name.
    ancillary_bounds : mapping
        The ``(low, high)`` of each "real" parameter that has bounds.
    n_predictors : int
        The number of linear predictors that use the main design. If there are several,
        `eta` is a sequence of arrays.
    closed_form : bool
        Whether `least_squares` and `moments` give the maximum-likelihood estimate.
    concave : bool
        Whether the log-likelihood is concave in all its predictors, after some
        reparametrisation of constant ancillary parameters. If not, a fit searches for
        other local maxima.
    concave_in_eta : bool
        Whether it is concave in `eta` at fixed ancillary parameters, so that the search
        varies only those. `concave` implies it.
    bounds : pair of float
        The range of `eta`. A closed-form estimate may equal either bound.
    shift_invariant : bool
        Whether the likelihood is invariant to adding one constant to all predictors, so
        that the ancillary parameters replace the intercept.
    separation_advice : str
        The remedy that a message about separation recommends.
    response_type : str
        ``"continuous"`` (the default) or ``"count"``, whose predictions are means; or
        ``"binary"``, ``"binomial"`` or ``"categorical"``, which predict probabilities.
    mean_link : {"identity", "log", None}
        The link between `eta` and the mean of the uncensored response.
    latent_link : Link or None
        The error distribution, if the response is a thresholded latent variable.
    censoring_limits : pair of float, or None
        The left and right limits of a censored response.
    dispersion : str or None
        The ancillary parameter that multiplies the variance. `var_weights` divide it,
        and deviances and residuals set it to 1, as R does.
    error_scale_names : tuple of str
        The names by which `het_test` identifies an ancillary scale parameter.
    has_fixed_dispersion : bool
        Whether `variance` assumes a dispersion of 1, which can be tested.
    has_normal_errors : bool
        Whether the response is `eta` plus a normal error. This enables prediction
        intervals, and the Koenker and Jarque–Bera tests.
    has_incidental_parameter_bias : bool
        Whether many fixed effects make the other coefficients inconsistent.
    null_likelihood : Likelihood or None
        The null model's likelihood, for a function that has no intercept to retain.
    saved_name : str or None
        The key under which a built-in likelihood is saved. It is not inherited.
    saved_keys : mapping
        The attribute that stores each constructor argument, in order, and its type:
        `float`, `int` (a count), ``Sequence[str]``, `Link` or `Likelihood`.

    Examples
    --------
    >>> class Weibull(Likelihood):
    ...     ancillary = {"shape": "positive"}
    ...
    ...     def loglike(self, y, eta, shape):
    ...         z = shape * (np.log(y) - eta)
    ...         return np.log(shape / y) + z - np.exp(z)
    """

    ancillary: Mapping[str, str] = frozendict()
    ancillary_bounds: Bounds = frozendict()
    n_predictors: int = 1
    closed_form: bool = False
    concave: bool = False
    concave_in_eta: bool = False
    bounds: tuple[float, float] = (-math.inf, math.inf)
    shift_invariant: bool = False
    separation_advice: str = "Merge the levels of these terms, or add rows."
    response_type: ResponseType = "continuous"
    mean_link: Literal["identity", "log"] | None = None
    latent_link: Link | None = None
    censoring_limits: tuple[float, float] | None = None
    dispersion: str | None = None
    error_scale_names: tuple[str, ...] = ("sigma2", "sigma", "scale")
    has_fixed_dispersion: bool = False
    has_normal_errors: bool = False
    has_incidental_parameter_bias: bool = True
    null_likelihood: Likelihood | None = None
    saved_name: ClassVar[str | None] = None
    saved_keys: ClassVar[Mapping[str, object]] = frozendict()

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if (name := vars(cls).get("saved_name")) is None:
            return
        registered = SAVED_LIKELIHOODS.get(name, cls)
        if registered.__qualname__ != cls.__qualname__:  # A reload may replace a class.
            raise TypeError(
                f"{cls.__name__} has saved_name={name!r}, which {registered.__name__} "
                "already uses."
            )
        SAVED_LIKELIHOODS[name] = cls

    # Methods that a subclass defines. `*_` lets it take `ancillary` positionally.

    def loglike(
        self, y: RowValues, eta: RowValues, /, *_: RowValues, **ancillary: RowValues
    ) -> RowValues:
        """Return the log-likelihood, constants included. `eta` is x′β plus offset."""
        raise NotImplementedError(f"{type(self).__name__} must define loglike.")

    def derivatives(
        self, y: RowValues, eta: RowValues, /, *_: RowValues, **ancillary: RowValues
    ) -> Derivatives | None:
        """Return the log-likelihood and its derivatives, or None if not analytic."""
        return None

    def expected_information(
        self, y: RowValues, eta: RowValues, /, *_: RowValues, **ancillary: RowValues
    ) -> Information | None:
        """Return the Fisher information, in the form of `Derivatives.information`."""
        return None

    def mean(
        self, eta: RowValues, /, *_: RowValues, **ancillary: RowValues
    ) -> RowValues:
        """Return the expected response, which predictions and effects require."""
        return None

    def mean_derivatives(
        self, eta: RowValues, /, *_: RowValues, **ancillary: RowValues
    ) -> Derivatives | None:
        """Return `mean` in the form of `derivatives`, or None if not analytic."""
        return None

    def variance(
        self, eta: RowValues, /, *_: RowValues, **ancillary: RowValues
    ) -> RowValues:
        """Return the variance of the response, or of one trial."""
        return None

    def deviance(
        self, y: RowValues, eta: RowValues, /, *_: RowValues, **ancillary: RowValues
    ) -> RowValues:
        """Return the deviance, or None if the model has none."""
        return None

    def get_outcome(self, y: RowValues, /) -> tuple[RowValues, RowValues]:
        """Return the response on the scale of `mean`, and the number of trials."""
        return y, 1.0

    def least_squares(
        self, y: RowValues, /, *_: RowValues, **ancillary: RowValues
    ) -> tuple[RowValues, RowValues]:
        """Return the target and weights of the regression that initialises β."""
        raise NotImplementedError(f"{type(self).__name__} must define least_squares.")

    def moments(
        self, y: RowValues, eta: RowValues, /, *_: RowValues, **ancillary: RowValues
    ) -> ValuesByName:
        """Return row values whose means initialise the ancillary parameters.

        It is called with each ancillary predictor at its offset, which is usually 0.
        """
        return {}

    def escapes(
        self, y: RowValues, eta: RowValues, /, *_: RowValues, **ancillary: RowValues
    ) -> Sequence[Escape]:
        """Return the directions in which a row can be separated."""
        return ()

    def compute_log_multiplicity(self, y: RowValues, /) -> RowValues:
        """Return the term of `loglike` that counts the orderings of grouped trials."""
        return 0.0

    # Methods that the rest of the package calls.

    @property
    def predicts_probability(self) -> bool:
        """Whether `mean` is a probability."""
        return self.response_type in {"binary", "binomial", "categorical"}

    def has_method(self, name: str) -> bool:
        """Return whether the likelihood overrides the optional method `name`."""
        return getattr(type(self), name) is not getattr(Likelihood, name)

    def get_scales(self) -> list[Scale]:
        """Return the scale of each ancillary parameter."""
        return [SCALES[range_name] for range_name in self.ancillary.values()]

    def get_ranges(self) -> dict[int, PredictorRange]:
        """Return the range of each bounded ancillary predictor, by its index."""
        ranges = {}
        for index, name in enumerate(self.ancillary, self.n_predictors):
            if self.ancillary[name] in _RANGES:
                ranges[index] = _RANGES[self.ancillary[name]]
            elif name in self.ancillary_bounds:
                ranges[index] = PredictorRange.from_bounds(*self.ancillary_bounds[name])
        return ranges

    def build_arguments(self, predictors: Predictors) -> tuple[RowValues, ValuesByName]:
        """Convert `predictors` to `eta` and the ancillary parameters by name."""
        n_eta = self.n_predictors
        items = zip(self.ancillary, self.get_scales(), predictors[n_eta:], strict=True)
        ancillary = {name: scale.to_parameter(values) for name, scale, values in items}
        return predictors[0] if n_eta == 1 else predictors[:n_eta], ancillary

    def evaluate_loglike(self, y: RowValues, predictors: Predictors) -> Floats:
        """Return `loglike` at `predictors`, and validate its shape."""
        eta, ancillary = self.build_arguments(predictors)
        values, class_name = self.loglike(y, eta, **ancillary), type(self).__name__
        return validate_row_values(values, np.shape(y)[-1], f"{class_name}.loglike")

    def differentiate_loglike(
        self, y: RowValues, predictors: Predictors, second_order: bool = True
    ) -> Derivatives:
        """Return `derivatives` at `predictors`, with omitted ones computed numerically.

        `information` may be None unless `second_order` is true.
        """
        eta, ancillary = self.build_arguments(predictors)
        analytic = self.derivatives(y, eta, **ancillary)
        if analytic and (analytic.information is not None or not second_order):
            return analytic
        loglike = partial(self.evaluate_loglike, y)
        numerical = self.differentiate_numerically(loglike, predictors, second_order)
        return (analytic or numerical)._replace(information=numerical.information)

    def differentiate_numerically(
        self, function: RowFunction, predictors: Predictors, second_order: bool = True
    ) -> Derivatives:
        """Differentiate a row-wise `function` by finite differences.

        The derivative with respect to a predictor at its bound is 0.
        """
        fixed_indices = [
            index
            for index, (low, high, _) in self.get_ranges().items()
            if not np.ndim(predictors[index]) and predictors[index] in (low, high)
        ]
        arguments = function, predictors, second_order, fixed_indices
        return Derivatives(*compute_finite_differences(*arguments))


def validate_row_values(
    values: RowValues, row_count: int, function_name: str
) -> Floats:
    """Check that `function_name` returned 1 value per row, and convert to float64."""
    if np.shape(values) == (row_count,):
        return np.asarray(values, dtype=float)
    if values is None:
        detail = "None. Add a return statement."
    elif not np.ndim(values):
        detail = "a scalar. Do not sum or average over the rows."
    else:
        detail = f"the shape {np.shape(values)}. Check for a column that broadcasts."
    raise MLRegError(
        f"{function_name} must return a value for each of {row_count:,} rows, but "
        f"returned {detail}"
    )
