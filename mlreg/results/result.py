"""The public interface of a fitted model."""

# Annotations remain strings, so that help() works without matplotlib.
from __future__ import annotations

import math
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import scipy
from numpy.typing import ArrayLike
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from mlreg._typing import Floats, UserInput
from mlreg.errors import MLRegError, check_option
from mlreg.estimation.solution import Aliasing
from mlreg.inference import classification, fitted_values, specification_tests
from mlreg.inference.classification import BinaryPredictions
from mlreg.inference.goodness_of_fit import compute_lr_statistic
from mlreg.inference.term_tests import find_droppable_terms
from mlreg.inference.wald import Test, check_alpha, compute_two_sided_p_values
from mlreg.report import diagnostic_plots, estimate_plots
from mlreg.report.estimates import Summary, add_alias_column
from mlreg.report.table import KeyValueTable, PValue
from mlreg.results import (
    diagnostics,
    effects,
    hypothesis_tests,
    parameters,
    predictions,
    refit,
    summary,
)
from mlreg.results.estimates import Estimates
from mlreg.results.predictions import RowFunction
from mlreg.results.serialization.document import save_state
from mlreg.results.state import FitState, ResultKind
from mlreg.results.summary import HeaderRow, warn_if_overdispersed

#: The label of a pseudo-R², and the function that computes it.
type R2Measure = tuple[str, Callable[[], float]]


class Result:
    """A fitted model. It is immutable, and it displays as its summary."""

    _kind: ClassVar[ResultKind] = ResultKind("generic")
    _interval_methods: ClassVar[tuple[str, ...]] = ("wald", "profile")

    def __init__(self, state: FitState) -> None:
        self._state = state

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def summary(self, alpha: float = 0.05) -> Summary:
        """Return the fit's statistics and tables.

        Parameters
        ----------
        alpha : float
            The intervals cover ``1 - alpha``.

        Returns
        -------
        Summary
            It has text and HTML representations, and the methods ``as_text``,
            ``as_html``, ``as_latex``, ``as_markdown`` and ``as_csv``.
        """
        check_alpha(alpha)
        fit_rows = self._list_fit_rows()
        if (dispersion := self._state.get_dispersion(allow_pass=True)) is not None:
            fit_rows.append(("Pearson dispersion", dispersion.ratio))
        header = KeyValueTable(self._list_model_rows(), fit_rows)
        frames, notes = self._build_marked_frames(alpha), self._list_notes()
        return summary.build_summary(self._state, alpha, header, *frames, notes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result as JSON, for `mlreg.load`. It contains no rows of data.

        An existing file is replaced atomically. If loading requires user-defined
        functions or a user-defined likelihood, a warning names them.
        """
        save_state(self._state, path)

    # The model

    @property
    def model(self) -> Any:
        """The model that was fitted."""
        return self._state.require_training_data("model").model

    @property
    def formula(self) -> str | None:
        """The formula as text, or None for a model from arrays."""
        return self._state.model_spec.formula

    @property
    def nobs(self) -> int:
        """The number of rows used; with frequency weights, the sum of the weights."""
        return self._state.statistics.nobs

    @property
    def n_dropped(self) -> int:
        """The number of rows dropped for a missing value."""
        return self._state.model_spec.dropped_count

    @property
    def df_model(self) -> int:
        """The number of estimated parameters in excess of the null model's."""
        return self._state.df_model

    @property
    def df_resid(self) -> int:
        """`nobs` minus the number of regression coefficients that are not dropped."""
        return self._state.df_resid

    @property
    def converged(self) -> bool:
        """True, since a fit that does not converge raises an error."""
        return True

    @property
    def n_iter(self) -> int:
        """The number of Newton steps on all the rows; 0 for a closed form."""
        return self._state.statistics.iteration_count

    # Parameters and their covariance

    @property
    def params(self) -> pd.Series:
        """The regression coefficients: NaN if dropped, ±inf if they diverge."""
        values = self._state.coefficients.reported_params
        return parameters.label_coefficients(self._state, values)

    @property
    def bse(self) -> pd.Series:
        """The standard errors of `params`."""
        warn_if_overdispersed(self._state)
        return parameters.label_coefficients(self._state, self._state.standard_errors)

    @property
    def tvalues(self) -> pd.Series:
        """`params` divided by `bse`: z, or t with ``small_sample``.

        With Firth's penalty it is the signed root of the penalised likelihood ratio.
        """
        warn_if_overdispersed(self._state)
        return parameters.label_coefficients(self._state, self._test_statistics)

    @property
    def pvalues(self) -> pd.Series:
        """The two-sided p-value of each coefficient against zero."""
        warn_if_overdispersed(self._state)
        df = self._state.covariance.df
        values = compute_two_sided_p_values(self._test_statistics, df)
        return parameters.label_coefficients(self._state, values)

    @property
    def ancillary(self) -> pd.DataFrame:
        """The other parameters, such as ``sigma2``, in the standard columns."""
        return parameters.build_ancillary_frame(self._state, 0.05)

    @property
    def cov_type(self) -> str:
        """The type of covariance that standard errors, tests and intervals use."""
        return self._state.covariance.cov_type

    def cov_params(self, full: bool = False) -> pd.DataFrame:
        """Return the covariance of the coefficients.

        Parameters
        ----------
        full : bool
            Include the ancillary parameters, on the scale on which they are reported.
        """
        warn_if_overdispersed(self._state)
        index = parameters.create_parameter_index(self._state, full)
        matrix = self._state.reported_covariance[: len(index), : len(index)]
        return pd.DataFrame(matrix, index, index.view(), copy=True)

    def conf_int(
        self, alpha: float = 0.05, method: str | None = None, full: bool = False
    ) -> pd.DataFrame:
        """Return confidence intervals, as the columns ``conf_low`` and ``conf_high``.

        Parameters
        ----------
        alpha : float
            The intervals cover ``1 - alpha``.
        method : {"wald", "profile"}, optional
            ``"wald"`` is the default, except for Firth's estimate. ``"profile"`` gives
            the values that the LR test does not reject, as R's ``confint`` does; a
            limit that does not exist is ±inf. `Bernoulli` adds ``"wilson"``, its
            default, and ``"exact"``.
        full : bool
            Include the ancillary parameters.
        """
        method = self._choose_interval_method(method)
        index = parameters.create_parameter_index(self._state, full)
        warn_if_overdispersed(self._state)
        intervals = self._compute_intervals(alpha, method, len(index))
        return pd.DataFrame(intervals, index, parameters.INTERVAL_COLUMNS, copy=True)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the coefficient table, with intervals that cover ``1 - alpha``."""
        warn_if_overdispersed(self._state)
        statistics, layout = self._test_statistics, self._state.layout
        method = self._default_interval_method
        intervals = self._compute_intervals(alpha, method, layout.coefficient_count)
        return parameters.build_coefficient_frame(self._state, statistics, intervals)

    def with_cov(
        self,
        cov_type: str | None = None,
        *,
        information: str | None = None,
        **cov_kwds: object,
    ) -> Self:
        """Return the same estimate with another covariance.

        Its tests, intervals, effects and tables all use the new covariance.

        Parameters
        ----------
        cov_type : str, optional
            None keeps the current type, and those of its options that are not given.

            - ``"nonrobust"``: the inverse of the information.
            - ``"opg"``: the inverse of the outer product of the scores.
            - ``"HC0"`` to ``"HC3"``: as R's ``sandwich::vcovHC``.
            - ``"cluster"``: as ``vcovCL(type="HC0")``. It requires `groups`.
            - ``"HAC"``: Newey–West, in row order. It requires `maxlags`.
            - ``"bootstrap"``: resamples the rows, or the clusters in `groups`.
        information : {"observed", "expected"}, optional
            The negative Hessian or the Fisher information. None keeps the current type.
        **cov_kwds
            - ``groups`` is a column name, a Series (aligned by index) or an array (by
              position); or a list of those, for multiway clustering.
            - ``maxlags`` is the largest lag with a nonzero weight.
            - ``reps=500`` and ``seed=0`` configure the bootstrap.

        Examples
        --------
        >>> result.with_cov("HC3").summary()
        >>> result.with_cov("cluster", groups=["firm", "year"]).bse
        """
        state = refit.replace_covariance(self._state, cov_type, information, cov_kwds)
        return type(self)(state)

    # Goodness of fit

    @property
    def llf(self) -> float:
        """The maximum of the log-likelihood, constants included."""
        return self._state.statistics.loglike

    @property
    def llnull(self) -> float:
        """`llf` of the null model, which has the same weights and offset.

        Its x′β is a constant, or zero if the design does not span a constant.
        """
        return self._state.null_loglike

    @property
    def llr(self) -> float:
        """The likelihood-ratio statistic against the null model."""
        return compute_lr_statistic(self.llf, self.llnull) if self.df_model else 0.0

    @property
    def llr_pvalue(self) -> float:
        """The p-value of `llr`, on `df_model` degrees of freedom."""
        if not self.df_model or not math.isfinite(self.llr):
            return math.nan
        return float(scipy.special.chdtrc(self.df_model, self.llr))

    @property
    def deviance(self) -> float:
        """The residual deviance, as in R."""
        return self._state.deviance

    @property
    def null_deviance(self) -> float:
        """The deviance of the null model, at any fitted ``alpha`` or ``sigma``."""
        return self._state.null_deviance

    @property
    def aic(self) -> float:
        """Akaike's criterion, which counts every estimated parameter, as in R."""
        return self._state.compute_criterion(2)

    @property
    def bic(self) -> float:
        """Schwarz's criterion, which counts every estimated parameter, as in R."""
        return self._state.compute_criterion(math.log(self.nobs))

    @property
    def prsquared(self) -> float:
        """McFadden's pseudo-R², as in statsmodels and Stata."""
        return self.pseudo_r2("mcfadden")

    def pseudo_r2(self, kind: str = "aldrich_nelson") -> float:
        """Return a pseudo-R².

        Parameters
        ----------
        kind : str
            ``"aldrich_nelson"``, 1 − 1 / (1 + 2 (llf − llnull) / n); ``"mcfadden"``,
            ``"mcfadden_adj"``, ``"cox_snell"``, ``"nagelkerke"``,
            ``"veall_zimmermann"`` or ``"deviance"``. Binary models add
            ``"mckelvey_zavoina"``, ``"efron"`` and ``"tjur"``. Aldrich–Nelson's is for
            discrete choice; `summary` shows the default kind for the model.
        """
        with np.errstate(all="ignore"):
            return float(self._state.compute_pseudo_r2(kind))

    # Fitted values, residuals and predictions

    @property
    def fittedvalues(self) -> pd.Series:
        """The fitted mean of each row used: for a binary model, a probability."""
        return self._evaluate_rows("fittedvalues", fitted_values.compute_fitted_mean)

    @property
    def linear_predictor(self) -> pd.Series:
        """x′β plus the offset, for each row used."""
        function = fitted_values.compute_linear_predictor
        return self._evaluate_rows("linear_predictor", function)

    @property
    def resid_response(self) -> pd.Series:
        """The response minus its fitted mean; with `trials`, as a proportion."""
        function = fitted_values.compute_response_residuals
        return self._evaluate_rows("resid_response", function)

    @property
    def resid_pearson(self) -> pd.Series:
        """Pearson residuals, as R's ``residuals(fit, "pearson")``."""
        function = fitted_values.compute_pearson_residuals
        return self._evaluate_rows("resid_pearson", function)

    @property
    def resid_dev(self) -> pd.Series:
        """Deviance residuals, as R's ``residuals(fit, "deviance")``."""
        function = fitted_values.compute_deviance_residuals
        return self._evaluate_rows("resid_dev", function)

    @property
    def resid_generalized(self) -> pd.Series:
        """The derivative of each row's log-likelihood in its linear predictor."""
        function = fitted_values.compute_generalized_residuals
        return self._evaluate_rows("resid_generalized", function)

    def predict(
        self,
        data: UserInput = None,
        which: str = "mean",
        *,
        offset: UserInput = None,
        exposure: UserInput = None,
    ) -> pd.Series:
        """Predict with the levels, knots and centres of the fit.

        Parameters
        ----------
        data : DataFrame, mapping or array, optional
            New rows. By default, the rows that the fit used. Rows in a Dask DataFrame
            give a lazy Dask Series.
        which : {"mean", "linear"}
            The mean of the response, or x′β plus the offset.
        offset, exposure : str, Series or array, optional
            The values for the new rows. Required unless the fit used a column name.

        Returns
        -------
        Series
            One value for each row, on its index. It is NaN where an input is missing,
            or where the prediction depends on a coefficient that was dropped.
        """
        auxiliary = {"offset": offset, "exposure": exposure}
        return predictions.predict_rows(self._state, data, which, auxiliary)

    def get_prediction(
        self,
        data: UserInput = None,
        which: str = "mean",
        *,
        offset: UserInput = None,
        exposure: UserInput = None,
        var_weights: UserInput = None,
    ) -> Estimates:
        """Return predictions with standard errors and intervals.

        Intervals are computed for the linear predictor and transformed, so that they
        are within the range of the mean. `LinearML` adds ``pred_low`` and
        ``pred_high``, for a new observation.

        Parameters
        ----------
        data, which, offset, exposure
            As for `predict`.
        var_weights : str, Series or array, optional
            The new rows' weights, for ``pred_low`` and ``pred_high``. The default is
            the column that the fit used, if the new data has it.
        """
        auxiliary = {"offset": offset, "exposure": exposure, "var_weights": var_weights}
        return predictions.tabulate_predictions(self._state, data, which, auxiliary)

    # Hypothesis tests and model selection

    def wald_test(self, hypothesis: object) -> Test:
        """Test a hypothesis with the estimates and their covariance.

        Parameters
        ----------
        hypothesis : str, matrix, pair or Result
            - Equations, such as ``"x1 = 0, x2 = 2*x3"``. The name of a term alone
              means that all its coefficients are zero.
            - A matrix R, or a tuple ``(R, q)``, for Rβ = q. A DataFrame is aligned by
              name; otherwise the columns are in the order of `params`.
            - The result of a nested model on the same rows, smaller or larger.

        Returns
        -------
        Test
            χ², or F with ``small_sample``.

        Examples
        --------
        >>> result.wald_test("kidslt6 = kidsge6")
        >>> result.with_cov("HC1").wald_test(result.update(". ~ . - age"))
        """
        return hypothesis_tests.run_wald_test(self._state, _unwrap_result(hypothesis))

    def lr_test(self, hypothesis: object) -> Test:
        """Test a hypothesis by the likelihood ratio.

        `hypothesis` is as for `wald_test`. The restricted model is fitted to the same
        rows. Under a robust covariance the test is not valid, and raises an error. If
        the hypothesis puts a parameter on a bound, as ``"alpha = 0"`` does, the p-value
        is from the chi-bar-squared distribution.
        """
        state = self._require_rows("lr_test")
        return hypothesis_tests.run_lr_test(state, _unwrap_result(hypothesis))

    def lm_test(self, hypothesis: object) -> Test:
        """Test a hypothesis by the score at the restricted estimate (Rao's test).

        `hypothesis` is as for `wald_test`. The test uses the expected information if
        the likelihood has one, else the observed. Under a robust covariance it is the
        robust score test.
        """
        state = self._require_rows("lm_test")
        return hypothesis_tests.run_lm_test(state, _unwrap_result(hypothesis))

    def anova(self, type: int = 2, test: str | None = None) -> pd.DataFrame:
        """Test each term.

        Parameters
        ----------
        type : {2, 1}
            2 tests a term after all the others except those that contain it, as R's
            ``car::Anova``. 1 tests it after those before it, as R's ``anova``.
        test : {"lr", "wald", "lm", "F"}, optional
            The default is LR; Wald under a robust covariance; and F, which only
            `LinearML` has, with ``small_sample``.

        Returns
        -------
        DataFrame
            ``statistic``, ``df`` and ``p_value`` by term, and ``df_denom`` for F.
        """
        state = self._require_rows("anova")
        comparisons = hypothesis_tests.list_anova_comparisons(state, type)
        return self._test_terms(comparisons, test)

    def drop1(self, test: str | None = None) -> pd.DataFrame:
        """Test each term that can be dropped: one that no interaction contains.

        `test` and the table are as for `anova`.
        """
        terms = hypothesis_tests.list_testable_terms(self._require_rows("drop1"))
        return self._test_terms([(t, []) for t in find_droppable_terms(terms)], test)

    def add1(self, terms: str | Iterable[str], test: str | None = None) -> pd.DataFrame:
        """Test each term that could be added, on the same rows.

        Parameters
        ----------
        terms : str or list of str
            Such as ``["z", "x:g"]``, or a formula like ``"~ .^2"``. Terms already in
            the model are skipped, as are interactions that contain another new term.
        test : str, optional
            As for `anova`.
        """
        return refit.run_addition_tests(self._state, terms, test)

    def update(self, formula: str) -> Self:
        """Fit another formula on the same rows, with the same options and covariance.

        Parameters
        ----------
        formula : str
            A ``.`` denotes the same side of the current formula.

        Examples
        --------
        >>> result.update(". ~ . - age + educ:city")
        """
        return type(self)(refit.update_fit(self._state, formula))

    def step(
        self,
        direction: str = "backward",
        criterion: str = "aic",
        scope: str | Iterable[str] | None = None,
        keep: str | Iterable[str] = (),
    ) -> Self:
        """Drop or add one term at a time, while that lowers an information criterion.

        The tests and intervals of the result are not adjusted for the search.

        Parameters
        ----------
        direction : {"backward", "forward", "both"}
        criterion : {"aic", "bic"}
        scope : str or list of str, optional
            The terms that may be added, as for `add1`, besides those of this model.
        keep : str or list of str
            Terms that are never dropped.
        """
        state = refit.select_stepwise(self._state, direction, criterion, scope, keep)
        return self if state is self._state else type(self)(state)

    # Functions of the parameters

    def t_test(self, h: object) -> Estimates:
        """Return linear combinations of the parameters, each tested separately.

        Parameters
        ----------
        h : str, matrix or pair
            As for `wald_test`. ``"x1 + x2 = 1"`` estimates x1 + x2, and tests it
            against 1. A single positive ancillary parameter has its test and interval
            on the log scale, and no test against zero.
        """
        return effects.tabulate_combinations(self._state, h)

    def delta_method(self, expr: object, null: ArrayLike | None = None) -> Estimates:
        """Return nonlinear functions of the parameters, by the delta method.

        A function with a bounded range, such as ``exp(b)`` or ``plogis(b)``, has its
        interval and test on the log or logit scale.

        Parameters
        ----------
        expr : str, callable, or a list or mapping of those
            Text such as ``"-age / (2 * `I(age ** 2)`)"``, which may name ancillary
            parameters too; or a function of `params` that returns a number, an array
            or a Series. The keys of a mapping label the rows.
        null : float, list or mapping, optional
            The value that each row is tested against; a mapping is by row label. The
            default is 0 if the function's range contains it. Otherwise it is the value
            when the coefficients are 0, such as 1 for ``exp(b)``, or there is no test.
        """
        return effects.tabulate_functions(self._state, expr, null)

    def get_margeff(
        self,
        at: object = "overall",
        method: str = "dydx",
        variables: object = None,
        by: UserInput = None,
        dummy: bool = True,
    ) -> Estimates:
        """Return the effect of each variable on the mean, through the formula.

        Parameters
        ----------
        at : {"overall", "mean", "median"} or mapping
            Average over the rows; or set each number to its mean or median, and each
            factor to its proportions; or set the variables named, to one value or to
            each of a list, and average over the others as observed.
        method : {"dydx", "eyex", "dyex", "eydx"}
            An ``e`` instead of a ``d`` makes the change in y or in x relative.
        variables : str, list or mapping, optional
            The default is all variables. ``{"age": (25, 35)}`` gives the change between
            two values, and None instead of a pair gives the default effect.
        by : str, list of str, Series or array, optional
            Average within these groups.
        dummy : bool
            Whether factors and 0/1 variables get the discrete change, as opposed to the
            derivative in their indicator.

        Returns
        -------
        Estimates
            A row for each variable or level, in each group, value of `at` and outcome.
        """
        state = self._require_rows("get_margeff")
        return effects.tabulate_effects(state, at, method, variables, by, dummy)

    def predictive_margins(self, at: object = None, by: UserInput = None) -> Estimates:
        """Return average predictions, with some variables set to given values.

        Parameters
        ----------
        at : mapping, "mean" or "median", optional
            As for `get_margeff`: ``{"smoke": [0, 1]}`` predicts for all the rows as
            non-smokers, and then as smokers.
        by : str, list of str, Series or array, optional
            Average within these groups, as they were observed.

        Returns
        -------
        Estimates
            Intervals are on the link scale. Its `contrast` gives adjusted differences
            and ratios.
        """
        state = self._require_rows("predictive_margins")
        return effects.tabulate_margins(state, at, by)

    # Diagnostics

    def pred_table(self, threshold: float = 0.5) -> pd.DataFrame:
        """Count the observed outcomes (rows) by the predicted ones (columns).

        Parameters
        ----------
        threshold : float
            A binary response is predicted to be 1 where its probability is above this.
            With several outcomes, the most probable one is predicted.
        """
        state = self._require_rows("pred_table")
        return diagnostics.build_confusion_frame(state, threshold)

    def roc_auc(self) -> float:
        """Return the area under the ROC curve of a binary response (the C index)."""
        binary_predictions = self._collect_binary_predictions("roc_auc")
        return classification.RocCurve.from_predictions(*binary_predictions[:3]).area

    def brier_score(self) -> float:
        """Return the mean squared error of the fitted probabilities.

        With several outcomes, their squared errors are added, so its range is 0 to 2.
        """
        solution = self._require_rows("brier_score").solution
        return classification.compute_brier_score(solution)

    def hosmer_lemeshow(self, groups: int = 10) -> Test:
        """Test a binary model's fit in groups by the quantiles of its probabilities.

        Parameters
        ----------
        groups : int
            The number of groups, which ties can reduce. The df is that number minus 2.
        """
        rows, state = self._collect_binary_predictions("hosmer_lemeshow"), self._state
        specification_tests.check_simple_sample(
            state.solution, state.covariance, "The Hosmer–Lemeshow test"
        )
        return classification.run_hosmer_lemeshow_test(rows, groups)

    def link_test(self) -> Test:
        """Refit on x′β and its square, and test the square, as Stata's ``linktest``.

        It is a Wald test with this result's type of covariance. A small p-value
        indicates a misspecified link, or an omitted nonlinear term or interaction.
        """
        state = self._require_rows("link_test")
        return specification_tests.run_link_test(state.solution, state.covariance)

    def het_test(self, terms: str | Sequence[str] | None = None) -> Test:
        """Test that the error's variance is constant, by the LM test.

        For `LinearML` it is Koenker's, as R's ``lmtest::bptest``. With clusters, HAC or
        `sampling_weights` it is the robust score test.

        Parameters
        ----------
        terms : str or list of str, optional
            The regressors of the variance, as in ``"age + I(age**2)"``. They may use
            any column of the data. The default is the model's regressors.
        """
        return diagnostics.run_het_test(self._require_rows("het_test"), terms)

    def normality_test(self) -> Test:
        """Test that the error is normal.

        It is Jarque and Bera's test for `LinearML`. For `Probit` it is Bera, Jarque and
        Lee's: the LM test of the square and the cube of x′β.
        """
        state = self._require_rows("normality_test")
        return specification_tests.run_normality_test(state.solution, state.covariance)

    def vif(self) -> pd.DataFrame:
        """Return each term's variance inflation factor, as R's ``car::vif``.

        Returns
        -------
        DataFrame
            ``gvif`` and ``df``. To compare terms of several columns with the others,
            take ``gvif ** (1 / df)``. It does not depend on the result's covariance.
        """
        return diagnostics.build_vif_frame(self._require_rows("vif"))

    def get_influence(self) -> pd.DataFrame:
        """Return each row's leverage, Cook's distance and standardised residual.

        Returns
        -------
        DataFrame
            ``hat``, ``cooks_d`` and ``std_resid``, as R's ``hatvalues``,
            ``cooks.distance`` and ``rstandard``. With `freq_weights`, they are those of
            one copy of the row.
        """
        return diagnostics.build_influence_frame(self._require_rows("get_influence"))

    def dfbetas(self) -> pd.DataFrame:
        """Return each row's influence on each coefficient, in standard errors.

        It is R's ``dfbetas``: the estimate minus that without the row, which is exact
        for `LinearML` and a one-step approximation for the other models.
        """
        return diagnostics.build_dfbetas_frame(self._require_rows("dfbetas"))

    # Plots

    def plot_coefficients(
        self, alpha: float = 0.05, *, intercept: bool = False, ax: Axes | None = None
    ) -> Axes:
        """Plot each coefficient with its interval.

        Parameters
        ----------
        alpha : float
            The intervals cover ``1 - alpha``.
        intercept : bool
            Whether to plot the intercept. It is always plotted if there are no slopes.
        ax : Axes, optional
        """
        frame = self._build_marked_frames(alpha)[0]
        slopes = frame[frame.index.get_level_values(-1) != "Intercept"]
        frame = frame if intercept or slopes.empty else slopes
        return estimate_plots.plot_coefficients(
            frame, label="Coefficient", alpha=alpha, ax=ax
        )

    def plot_effect(
        self,
        variable: str,
        by: str | None = None,
        *,
        at: Mapping[str, UserInput] | None = None,
        alpha: float = 0.05,
        ax: Axes | None = None,
    ) -> Axes:
        """Plot the average prediction over the range or the levels of a variable.

        Parameters
        ----------
        variable : str
        by : str, optional
            The grouping variable of the curves. A model variable is set to each of
            its levels, or to its quartiles; any other column groups the rows. A model
            with several outcomes has a curve for each.
        at : mapping, optional
            The values of `variable` or `by`, or a single value of any other variable.
        alpha : float
            The bands cover ``1 - alpha`` at each point.
        ax : Axes, optional
        """
        state = self._require_rows("plot_effect")
        return diagnostics.plot_effect(state, variable, by, at, alpha, ax)

    def plot_profile(
        self, name: Hashable, alpha: float = 0.05, ax: Axes | None = None
    ) -> Axes:
        """Plot the likelihood-ratio statistic against the value of one parameter.

        Parameters
        ----------
        name : str
            A coefficient, or an ancillary parameter.
        alpha : float
            The interval that is marked covers ``1 - alpha``.
        ax : Axes, optional
        """
        return diagnostics.plot_profile(self._state, name, alpha, ax)

    def plot_diagnostics(self, ax: UserInput = None) -> Figure:
        """Plot panels of residuals and influence, as R's ``plot(fit)``.

        Parameters
        ----------
        ax : array of Axes, optional
            One Axes for each panel: four, or two for a model without hat values.
        """
        return diagnostics.plot_diagnostics(self._require_rows("plot_diagnostics"), ax)

    def plot_roc(self, ax: Axes | None = None) -> Axes:
        """Plot the ROC curve of a binary response, with the area under it."""
        observed, predicted, weights, _ = self._collect_binary_predictions("plot_roc")
        return diagnostic_plots.plot_roc(
            observed, predicted, weights=weights, event=self._state.event_label, ax=ax
        )

    def plot_calibration(
        self, groups: int = 10, alpha: float = 0.05, ax: Axes | None = None
    ) -> Axes:
        """Plot observed against predicted proportions, grouped as in `hosmer_lemeshow`.

        Parameters
        ----------
        groups : int
            The number of groups by fitted probability. Ties can reduce it.
        alpha : float
            The bars are Wilson's intervals, which cover ``1 - alpha`` if the rows are
            independent.
        ax : Axes, optional
        """
        binary_predictions = self._collect_binary_predictions("plot_calibration")
        return diagnostic_plots.plot_calibration(
            binary_predictions.observed,
            binary_predictions.predicted,
            weights=binary_predictions.weights,
            counts=binary_predictions.counts,
            groups=groups,
            event=self._state.event_label,
            alpha=alpha,
            ax=ax,
        )

    # Helpers

    def _require_rows(self, caller: str) -> FitState:
        self._state.require_training_data(caller)
        return self._state

    def _evaluate_rows(self, caller: str, function: RowFunction) -> pd.Series:
        return predictions.evaluate_training_rows(self._require_rows(caller), function)

    def _collect_binary_predictions(self, caller: str) -> BinaryPredictions:
        solution = self._require_rows(caller).solution
        return BinaryPredictions.from_solution(solution, caller)

    def _choose_interval_method(self, method: str | None) -> str:
        method = self._default_interval_method if method is None else method
        check_option("method", method, self._interval_methods)
        return method

    def _build_marked_frames(self, alpha: float) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the coefficients and ancillary parameters, with aliasing marked."""
        state, coefficient_count = self._state, self._state.layout.coefficient_count
        find_aliasing = partial(Aliasing.from_coefficients, state.coefficients)
        coefficients = self.summary_frame(alpha)
        ancillary = parameters.build_ancillary_frame(state, alpha)
        return (
            add_alias_column(coefficients, find_aliasing(slice(coefficient_count))),
            add_alias_column(ancillary, find_aliasing(slice(coefficient_count, None))),
        )

    # Hooks for subclasses

    @property
    def _default_interval_method(self) -> str:
        return "profile" if self._state.uses_penalized_profile else "wald"

    @property
    def _test_statistics(self) -> Floats:
        return parameters.compute_test_statistics(self._state)

    def _compute_intervals(
        self, alpha: float, method: str, parameter_count: int
    ) -> Floats:
        return parameters.compute_intervals(self._state, alpha, method, parameter_count)

    def _test_terms(
        self, comparisons: Sequence[hypothesis_tests.TermComparison], test: str | None
    ) -> pd.DataFrame:
        return hypothesis_tests.run_term_tests(self._state, comparisons, test)

    def _get_r2_measures(self) -> list[R2Measure]:
        """Return the applicable pseudo-R² measures. A comparison shows the first."""
        if self._kind.is_binary or self._state.model_spec.outcomes is not None:
            return [
                ("Pseudo-R² (Aldrich–Nelson)", self.pseudo_r2),
                ("Pseudo-R² (McFadden)", partial(self.pseudo_r2, "mcfadden")),
            ]
        # Cox–Snell equals R² for a normal response, and is invariant to the unit of y.
        return [("Pseudo-R² (Cox–Snell)", partial(self.pseudo_r2, "cox_snell"))]

    def _list_model_rows(self) -> list[HeaderRow]:
        return summary.list_model_rows(self._state)

    def _list_fit_rows(self) -> list[HeaderRow]:
        rows: list[HeaderRow] = [
            ("Log-likelihood", self.llf),
            ("Null log-likelihood", self.llnull),
            *(self._list_overall_test_rows() if self.df_model else []),
        ]
        with suppress(MLRegError):  # A saved file may lack the null deviance.
            rows += [(label, compute()) for label, compute in self._get_r2_measures()]
        return rows

    def _list_overall_test_rows(self) -> list[HeaderRow]:
        if not self._state.covariance.is_robust:
            label = f"LR χ²({self.df_model})"
            return [(label, self.llr), ("p-value", PValue(self.llr_pvalue))]
        if isinstance(test := self._state.overall_wald_test, str):
            return []
        label = f"Wald {test.distribution}"
        return [(label, test.statistic), ("p-value", PValue(test.pvalue))]

    def _list_notes(self) -> list[str]:
        return summary.list_notes(self._state)


def _unwrap_result(hypothesis: object) -> object:
    return hypothesis._state if isinstance(hypothesis, Result) else hypothesis
