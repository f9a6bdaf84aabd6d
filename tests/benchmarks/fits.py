"""From a frame to coefficients and standard errors, by each package's fastest API.

Each function returns the slopes of x0, x1, ... and their standard errors, which mean
the same however factors are coded or absorbed. Each imports its own package, so that no
other is in the process. Tolerances are set only where the default stops too early.
"""

import numpy as np
import pandas as pd

from tests.benchmarks.workloads import EXTRA_TERMS

FAMILIES = {"Logit": "binomial", "Poisson": "poisson", "LinearML": "gaussian"}


def drop_missing(frame, workload):
    return frame.dropna() if workload.has_missing_values else frame


def to_floats(frame, names):
    if isinstance(frame, pd.DataFrame):
        return frame[names].to_numpy(dtype=float)
    return frame[names].to_numpy().astype(float, copy=False)


def build_design_with_intercept(frame, workload):
    """Return the design with its constant last, copying each column once."""
    design = np.ones((len(frame), workload.column_count + 1), order="F")
    for j, name in enumerate(workload.numeric_names):
        design[:, j] = to_floats(frame, name)
    return design


def get_weights(frame, workload):
    return to_floats(frame, workload.weights) if workload.weights else None


def fit_mlreg_result(frame, workload):
    import mlreg

    model = getattr(mlreg, workload.model)
    return _fit_model(
        model.from_formula(workload.formula, frame, freq_weights=workload.weights),
        workload,
    )


def _fit_model(model, workload):
    # The peers all divide the residual sum of squares by n − k.
    return model.fit(small_sample=True) if workload.model == "LinearML" else model.fit()


def fit_mlreg_formula(frame, workload):
    result = fit_mlreg_result(frame, workload)
    # Indexing by label would be a significant part of the small case's time.
    first = 0 if workload.model.startswith("Ordered") else 1
    predictor_count = (
        len(result.params.index.levels[0]) if workload.model == "MNLogit" else 1
    )
    return tuple(
        series.to_numpy()
        .reshape(predictor_count, -1)[:, first : first + workload.column_count]
        .ravel()
        for series in (result.params, result.bse)
    )


def fit_mlreg_arrays(frame, workload):
    import mlreg

    model = getattr(mlreg, workload.model)(
        to_floats(frame, "y"), build_design_with_intercept(frame, workload)
    )
    result = _fit_model(model, workload)
    return result.params.to_numpy()[:-1], result.bse.to_numpy()[:-1]


def fit_statsmodels_result(frame, workload):
    import statsmodels.formula.api as smf

    if workload.model == "LinearML":
        return smf.ols(workload.formula, frame).fit(method="qr")
    return getattr(smf, workload.model.lower())(workload.formula, frame).fit(disp=False)


def fit_statsmodels_formula(frame, workload):
    result = fit_statsmodels_result(frame, workload)
    return result.params[workload.numeric_names], result.bse[workload.numeric_names]


def fit_statsmodels_arrays(frame, workload):
    import statsmodels.api as sm
    from statsmodels.miscmodels.ordinal_model import OrderedModel

    frame = drop_missing(frame, workload)
    y, x = to_floats(frame, "y"), build_design_with_intercept(frame, workload)
    quasi_newton = {"method": "bfgs", "gtol": 1e-6, "maxiter": 500, "disp": False}
    if workload.weights:
        weights = get_weights(frame, workload)
        model = sm.GLM(y, x, sm.families.Binomial(), freq_weights=weights)
        result = model.fit(method="newton", max_start_irls=0)
    elif workload.model == "LinearML":
        result = sm.OLS(y, x).fit(method="qr")
    elif workload.model.startswith("Ordered"):
        link = workload.model.removeprefix("Ordered").lower()
        result = OrderedModel(y, x[:, :-1], distr=link).fit(**quasi_newton)
    else:
        model = getattr(sm, workload.model)(y, x, check_rank=False)
        options = (
            quasi_newton if workload.model == "NegativeBinomial" else {"disp": False}
        )
        result = model.fit(**options)
    return result.params[: workload.column_count].T, result.bse[
        : workload.column_count
    ].T


def fit_glum(frame, workload):
    import tabmat
    from glum import GeneralizedLinearRegressor

    # One matrix serves both the fit and the errors.
    frame = drop_missing(frame, workload)
    if workload.factor_names:
        frame = frame.astype(dict.fromkeys(workload.factor_names, "category"))
    if workload.extra:
        x = tabmat.from_formula(
            "1 + " + " + ".join(workload.terms), frame, ensure_full_rank=True
        )
    elif workload.factor_names:
        x = tabmat.from_df(frame[workload.terms], drop_first=True)
    else:
        x = tabmat.DenseMatrix(to_floats(frame, workload.numeric_names))
    y, weights = to_floats(frame, "y"), get_weights(frame, workload)
    model = GeneralizedLinearRegressor(
        family=FAMILIES[workload.model],
        alpha=0,
        fit_intercept=not workload.extra,
        gradient_tol=1e-6,
        robust=False,
    ).fit(x, y, sample_weight=weights)
    dispersion = None if workload.model == "LinearML" else 1
    errors = model.std_errors(x, y, weights, dispersion=dispersion)
    n = len(y) if weights is None else weights.sum()
    errors *= np.sqrt(1 - len(errors) / n)  # Undoes glum's factor n / (n − k).
    slopes = model.coef_[1:] if workload.extra else model.coef_
    return slopes[: workload.column_count], errors[1 : 1 + workload.column_count]


def fit_rustystats(frame, workload):
    import polars as pl
    import rustystats as rs

    if isinstance(frame, pd.DataFrame):
        frame = pl.from_pandas(frame)
    if workload.has_missing_values:
        frame = frame.drop_nulls()
    linear, factor = {"type": "linear"}, {"type": "categorical"}
    terms = dict.fromkeys(workload.numeric_names, linear) | dict.fromkeys(
        workload.factor_names, factor
    )
    terms |= {
        "spline": {"s": {"type": "bs", "df": 7}},
        "slopes": {"s": linear},
    }.get(workload.extra, {})
    interactions = {
        "slopes": [{"g0": factor, "s": linear, "include_main": False}],
        "cells": [{"g0": factor, "g1": factor, "include_main": False}],
    }.get(workload.extra)
    family = FAMILIES[workload.model]
    model = rs.glm_dict(
        "y", terms, frame, interactions, family=family, weights=workload.weights
    )
    result = model.fit()
    slopes = slice(1, 1 + workload.column_count)
    return result.params[slopes], result.bse()[slopes]


def fit_pyfixest(frame, workload):
    import pyfixest as pf

    absorbed = (
        "g0^g1" if workload.extra == "cells" else " + ".join(workload.factor_names)
    )
    extra = [] if workload.extra == "cells" else EXTRA_TERMS[workload.extra]
    formula = (
        "y ~ "
        + " + ".join(workload.numeric_names + extra)
        + (absorbed and f" | {absorbed}")
    )
    options = {"vcov": "iid", "copy_data": False, "store_data": False, "lean": True}
    if workload.model == "LinearML":
        result = pf.feols(formula, frame, **options)
    else:
        options["ssc"] = pf.ssc(k_adj=False)
        if workload.model == "Poisson":
            result = pf.fepois(formula, frame, **options)
        else:
            result = pf.feglm(formula, frame, workload.model.lower(), **options)
    return result.coef()[workload.numeric_names], result.se()[workload.numeric_names]


def fit_scikit_learn(frame, workload):
    """Return only coefficients: scikit-learn computes no standard errors."""
    from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge

    newton = {"solver": "newton-cholesky", "tol": 1e-6}
    if workload.model == "Logit":
        model = LogisticRegression(C=np.inf, **newton)
    elif workload.model == "Poisson":
        model = PoissonRegressor(alpha=0, **newton)
    else:
        model = Ridge(alpha=0, solver="cholesky")  # Faster than LinearRegression.
    frame = drop_missing(frame, workload)
    model.fit(
        _build_sklearn_design(frame, workload),
        to_floats(frame, "y"),
        get_weights(frame, workload),
    )
    return model.coef_.ravel()[: workload.column_count], None


def _build_sklearn_design(frame, workload):
    from scipy import sparse
    from sklearn.preprocessing import SplineTransformer

    numeric_names = to_floats(frame, workload.numeric_names)
    if workload.extra == "spline":
        spline = SplineTransformer(5, knots="quantile", include_bias=False)
        return np.hstack([numeric_names, spline.fit_transform(to_floats(frame, ["s"]))])
    if not workload.factor_names:
        return numeric_names

    def build_indicators(codes, values):
        return sparse.csr_array((values, codes, np.arange(len(codes) + 1)))

    codes = [pd.factorize(frame[name])[0] for name in workload.factor_names]
    if workload.extra == "cells":
        codes = [codes[0] * workload.levels[1] + codes[1]]
    parts = [build_indicators(c, np.ones(len(frame)))[:, 1:] for c in codes]
    if workload.extra == "slopes":
        parts.append(build_indicators(codes[0], to_floats(frame, "s")))
    return sparse.hstack([sparse.csr_array(numeric_names), *parts], format="csr")


def fit_mlreg_without_derivatives(frame, workload):
    from scipy.special import gammaln

    import mlreg

    class NumericalPoisson(mlreg.Likelihood):
        def loglike(self, y, eta):
            return y * eta - np.exp(eta) - gammaln(y + 1)

    model = mlreg.MLModel.from_formula(
        workload.formula, frame, likelihood=NumericalPoisson()
    )
    result = model.fit()
    return result.params[workload.numeric_names], result.bse[workload.numeric_names]


def build_location_scale_fit(analytic):
    """Return a fit of a user-defined logistic location-scale likelihood."""

    def fit(frame, workload):
        import mlreg

        class NumericalLogistic(mlreg.Likelihood):
            ancillary = {"scale": "positive"}  # noqa: RUF012

            def loglike(self, y, eta, scale):
                z = np.abs(y - eta) / scale
                return -z - 2 * np.log1p(np.exp(-z)) - np.log(scale)

        class AnalyticLogistic(NumericalLogistic):
            def derivatives(self, y, eta, scale):
                z = (y - eta) / scale
                first_derivative = np.tanh(z / 2)
                second_derivative = (1 - first_derivative * first_derivative) / 2
                mixed_derivative = first_derivative + z * second_derivative
                return mlreg.Derivatives(
                    self.loglike(y, eta, scale),
                    [first_derivative / scale, z * first_derivative - 1],
                    {
                        (0, 0): second_derivative / scale**2,
                        (0, 1): mixed_derivative / scale,
                        (1, 1): z * mixed_derivative,
                    },
                )

        likelihood = AnalyticLogistic() if analytic else NumericalLogistic()
        model = mlreg.MLModel.from_formula(
            workload.formula, frame, likelihood=likelihood
        )
        result = model.fit()
        return result.params[workload.numeric_names], result.bse[workload.numeric_names]

    return fit
