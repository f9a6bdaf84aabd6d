"""The direct subclasses of `Result`, with model-specific members or conventions."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

import numpy as np
import pandas as pd
import scipy

from mlreg._typing import Floats, UserInput
from mlreg.errors import MLRegError, check_option
from mlreg.inference import wald
from mlreg.likelihoods.base import Likelihood
from mlreg.likelihoods.links import LINKS
from mlreg.report.table import PValue
from mlreg.results import hypothesis_tests, predictions, refit
from mlreg.results.effects import tabulate_ratios
from mlreg.results.estimates import Estimates
from mlreg.results.parameters import TEST_COLUMNS
from mlreg.results.result import R2Measure, Result
from mlreg.results.state import ResultKind
from mlreg.results.summary import HeaderRow

_BINOMIAL_INTERVALS = {
    "wilson": wald.compute_wilson_interval,
    "exact": wald.compute_clopper_pearson_interval,
}


class BinaryResult(Result):
    """The result of a model for a binary response."""

    _kind = ResultKind("binary", is_binary=True)


class LogitResult(Result):
    """The result of `Logit`."""

    _kind = ResultKind("logit", is_binary=True)

    def odds_ratios(
        self,
        h: object = None,
        variables: object = None,
        at: object = None,
        alpha: float = 0.05,
        method: str | None = None,
    ) -> Estimates:
        """Return odds ratios: by default, exp of each coefficient.

        Parameters
        ----------
        h : str, matrix or pair, optional
            Combinations of the coefficients, as for `t_test`: ``"10*age"``.
        variables : str, list or mapping, optional
            Changes through the formula: ``{"age": (25, 35)}``. A name alone means each
            level of a factor against its reference, or a unit increase of a number.
        at : mapping, "mean" or "median", optional
            The values of the variables that interact with `variables`.
        alpha : float
            The intervals cover ``1 - alpha``.
        method : {"wald", "profile"}, optional
            The default is ``"wald"``, or ``"profile"`` under Firth's penalty.
        """
        if self._state.likelihood.ancillary:
            raise MLRegError(
                "With a scale formula, a coefficient is not the log of an odds ratio. "
                "Use get_margeff or predictive_margins."
            )
        state, method = self._state, self._choose_interval_method(method)
        return tabulate_ratios(state, "Odds ratio", h, variables, at, alpha, method)


class CountResult(Result):
    """The result of a model for counts, with a log link."""

    _kind = ResultKind("count", fixes_null_ancillary=True)

    def rate_ratios(
        self,
        h: object = None,
        variables: object = None,
        at: object = None,
        alpha: float = 0.05,
        method: str | None = None,
    ) -> Estimates:
        """Return rate ratios: by default, exp of each coefficient.

        The parameters are those of ``LogitResult.odds_ratios``.
        """
        state, method = self._state, self._choose_interval_method(method)
        return tabulate_ratios(state, "Rate ratio", h, variables, at, alpha, method)

    def _get_r2_measures(self) -> list[R2Measure]:
        # Deviances of different families are not comparable, so the label names it.
        label = f"Pseudo-R² ({self._state.model_spec.title} deviance)"
        return [(label, partial(self.pseudo_r2, "deviance"))]


class BernoulliResult(Result):
    """The result of `Bernoulli`. It has no test of p = 0.

    Its intervals are Wilson's, or under a robust covariance Wald's on the logit scale.
    """

    # A hypothesis about the grouping term would set every p to zero.
    _kind = ResultKind(
        "bernoulli", ("group_counts",), is_binary=True, has_term_hypotheses=False
    )
    _interval_methods = ("wilson", "exact", "wald", "profile")

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return each p with its standard error and interval."""
        return super().summary_frame(alpha).drop(columns=TEST_COLUMNS)

    def step(self, *args: object, **kwargs: object) -> NoReturn:
        """Raise an error, since the model has at most one term."""
        raise MLRegError(
            "Bernoulli has at most one grouping, which anova() tests. To search among "
            "several terms, use Logit."
        )

    @property
    def _default_interval_method(self) -> str:
        return "wald" if self._state.covariance.is_robust else "wilson"

    @property
    def _test_statistics(self) -> Floats:
        return np.full(self._state.layout.size, np.nan)

    def _compute_intervals(
        self, alpha: float, method: str, parameter_count: int
    ) -> Floats:
        state, coefficients = self._state, self._state.coefficients
        if method == "profile":
            return super()._compute_intervals(alpha, method, parameter_count)
        if method != "wald" and state.covariance.is_robust:
            raise MLRegError(
                f"method={method!r} counts independent trials of equal weight, which a "
                f'robust covariance ({self.cov_type}) does not assume. Use "wald".'
            )
        if method != "wald":
            successes, trials = state.group_counts
            limits = _BINOMIAL_INTERVALS[method](successes, trials, alpha)
            return np.column_stack(limits)
        # At p = 0 or 1 the standard error is zero, which gives no valid interval.
        std_errors = np.where(coefficients.is_at_bound, np.nan, state.standard_errors)
        critical_value = wald.compute_critical_value(alpha, None)
        deltas = np.outer(std_errors, [-1, 1]) * critical_value
        p = coefficients.reported_params[:, None]
        if not state.covariance.is_robust:
            return p + deltas
        return scipy.special.expit(scipy.special.logit(p) + deltas / (p * (1 - p)))

    def _test_terms(
        self, comparisons: Sequence[hypothesis_tests.TermComparison], test: str | None
    ) -> pd.DataFrame:
        """Test that all groups have the same p."""
        state = self._state
        test_type, tests = hypothesis_tests.choose_test_type(state, test), {}
        for term, _ in comparisons:
            name = term.name.removeprefix("C(").removesuffix(")")
            null = refit.update_fit(state, ". ~ 1")
            tests[name] = hypothesis_tests.run_nested_test(state, null, name, test_type)
        return hypothesis_tests.tabulate_tests(tests, test_type)

    def _list_fit_rows(self) -> list[HeaderRow]:
        if self.df_model:
            return super()._list_fit_rows()
        return [("Log-likelihood", self.llf)]

    def _list_notes(self) -> list[str]:
        note = "Intervals are Wilson's."
        if self._state.covariance.is_robust:
            note = "Intervals are Wald's on the logit scale."
            if self._state.coefficients.is_at_bound.any():
                note += " A p of 0 or 1 has none."
        return [note, *super()._list_notes()]


class LinearResult(Result):
    """The result of `LinearML`."""

    _kind = ResultKind("linear", has_f_test=True)

    @property
    def sigma2(self) -> float:
        """The maximum-likelihood estimate of σ², RSS / n."""
        return float(self._state.coefficients.reported_params[-1])

    @property
    def resid(self) -> pd.Series:
        """The response minus its fitted value."""
        return self.resid_response

    @property
    def ssr(self) -> float:
        """The residual sum of squares, weighted if the fit was."""
        return self.deviance

    @property
    def rsquared(self) -> float:
        """The fraction of the null model's sum of squares that the terms explain."""
        if math.isinf(self.llnull):  # The total sum of squares is zero.
            return math.nan
        return -math.expm1(-self.llr / self.nobs)

    @property
    def rsquared_adj(self) -> float:
        """`rsquared`, adjusted for the degrees of freedom."""
        if not self.df_resid:
            return math.nan
        return 1 - (1 - self.rsquared) * (1 + self.df_model / self.df_resid)

    @property
    def fvalue(self) -> float:
        """The F statistic against the null model: Wald's, under a robust covariance."""
        if not self.df_model or math.isinf(self.llf):
            return math.nan
        if not self._state.covariance.is_robust:
            return math.expm1(self.llr / self.nobs) * self.df_resid / self.df_model
        if isinstance(test := self._state.overall_wald_test, str):
            return math.nan
        return test.statistic / (test.df if test.df_denom is None else 1)

    @property
    def f_pvalue(self) -> float:
        """The p-value of `fvalue`."""
        _, df_denom = hypothesis_tests.get_f_scale(self._state)
        return float(scipy.special.fdtrc(self.df_model, df_denom, self.fvalue))

    def _get_r2_measures(self) -> list[R2Measure]:
        return []

    def _list_fit_rows(self) -> list[HeaderRow]:
        rows = super()._list_fit_rows()
        return [*rows, ("R²", self.rsquared), ("Adjusted R²", self.rsquared_adj)]

    def _list_overall_test_rows(self) -> list[HeaderRow]:
        if math.isinf(self.llf):
            return []
        if self._state.covariance.is_robust or not self._state.covariance.small_sample:
            return super()._list_overall_test_rows()
        label = f"F({self.df_model}, {self.df_resid})"
        return [(label, self.fvalue), ("p-value", PValue(self.f_pvalue))]

    def _list_notes(self) -> list[str]:
        covariance, df = self._state.covariance, self._state.covariance.df
        if math.isinf(self.llf):
            note = "The fit is perfect: σ² is zero, and inference has no meaning."
        elif covariance.is_robust and df is None:
            note = "Inference uses z and χ²; fit(small_sample=True) gives t and F."
        elif covariance.is_robust:
            note = f"Inference is small-sample: t and F on {df:,} degrees of freedom."
        elif covariance.small_sample:
            note = "Inference is small-sample, as in R's lm: RSS / (n − k), t and F."
        else:
            note = (
                "Inference is by maximum likelihood: RSS / n, z and χ². "
                "fit(small_sample=True) gives that of R's lm."
            )
        return [note, *super()._list_notes()]


def _create_undefined_property(name: str) -> property:
    def raise_undefined_error(result: Result) -> NoReturn:
        raise MLRegError(
            f"{name} is undefined when sigma2 has a formula. The coefficients of "
            "log σ² are in result.ancillary, and result.llr tests the whole model."
        )

    return property(raise_undefined_error)


class HeteroskedasticResult(Result):
    """The result of `LinearML` with a formula for ``sigma2``."""

    _kind = ResultKind("heteroskedastic")

    resid = LinearResult.resid
    sigma2 = _create_undefined_property("sigma2")
    ssr = _create_undefined_property("ssr")
    rsquared = _create_undefined_property("rsquared")
    rsquared_adj = _create_undefined_property("rsquared_adj")
    fvalue = _create_undefined_property("fvalue")
    f_pvalue = _create_undefined_property("f_pvalue")

    def _get_r2_measures(self) -> list[R2Measure]:
        return []


class CensoredResult(Result):
    """The result of `Tobit`, whose summary counts the censored rows."""

    _kind = ResultKind("censored", ("n_censored",), fixes_null_ancillary=True)

    def _list_model_rows(self) -> list[HeaderRow]:
        limits = self._state.likelihood.censoring_limits or ()
        sides = zip(("Left", "Right"), limits, self._state.censored_counts, strict=True)
        return super()._list_model_rows() + [
            (f"{side}-censored at {limit:g}", row_count)
            for side, limit, row_count in sides
            if math.isfinite(limit)
        ]


class FunctionResult(Result):
    """The result of ``MLModel.from_function``. It has no null model."""

    _kind = ResultKind("function", is_function=True)

    def _list_fit_rows(self) -> list[HeaderRow]:
        return [("Log-likelihood", self.llf)]


class BinaryFunctionResult(Result):
    """The result of ``BinaryChoice.from_function``. Its null model is a constant p."""

    _kind = ResultKind("binary_function", is_binary=True, is_function=True)

    def predict(self, data: UserInput = None, which: str = "mean") -> pd.Series:  # type: ignore[override]
        """Return P(y = 1) for new rows, or by default for the rows used."""
        check_option("which", which, ("mean",))
        if data is None:
            return self.fittedvalues
        return predictions.predict_with_function(self._state, data)

    def get_prediction(self, data: UserInput = None, which: str = "mean") -> Estimates:  # type: ignore[override]
        """Return P(y = 1) with standard errors, and intervals on the logit scale."""
        check_option("which", which, ("mean",))
        return predictions.tabulate_function_predictions(self._state, data)

    def _list_overall_test_rows(self) -> list[HeaderRow]:
        return []  # The null model need not be nested in the function.


def _is_binary(likelihood: Likelihood) -> bool:
    return likelihood.response_type in {"binary", "binomial"}


#: The registry of result classes, each with a predicate on its likelihood.
LIKELIHOOD_REQUIREMENTS: dict[type[Result], Callable[[Likelihood], bool]] = {
    CountResult: lambda x: x.mean_link == "log",
    CensoredResult: lambda x: x.censoring_limits is not None,
    LogitResult: lambda x: _is_binary(x) and x.latent_link is LINKS["logit"],
    BinaryResult: lambda x: _is_binary(x) and x.latent_link is not None,
    BinaryFunctionResult: lambda x: _is_binary(x) and not x.n_predictors,
    BernoulliResult: lambda x: _is_binary(x) and x.mean_link == "identity",
    FunctionResult: lambda x: not (_is_binary(x) or x.n_predictors),
    LinearResult: lambda x: x.has_normal_errors,
    HeteroskedasticResult: lambda x: x.has_normal_errors,
    Result: lambda _: True,
}


def select_result_class(likelihood: Likelihood) -> type[Result]:
    """Return the first result class whose requirement `likelihood` meets."""
    requirements = LIKELIHOOD_REQUIREMENTS.items()
    return next(cls for cls, is_satisfied in requirements if is_satisfied(likelihood))
