"""Calls on a fitted model, imports, and lower bounds on the time of a fit.

A `prepare` function does the untimed setup and returns the call to time, and a `time`
function builds one. The call returns values and their standard errors, or None.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd

from tests.benchmarks.fits import fit_mlreg_result, fit_statsmodels_result, to_floats


def time_fit(fit, compare=True):
    """Time a function of fits.py, with no untimed setup."""

    def prepare(frame, workload):
        def call():
            output = fit(frame, workload)
            return output if compare else None

        return call

    return prepare


def time_predict(fit_result, row_count=None):
    def prepare(frame, workload):
        result, new_data = fit_result(frame, workload), frame.iloc[:row_count]
        return lambda: (result.predict(new_data), None)

    return prepare


def prepare_mlreg_margeff(frame, workload):
    result = fit_mlreg_result(frame, workload)

    def call():
        table = result.get_margeff().summary_frame()
        return table["estimate"], table["std_error"]

    return call


def prepare_statsmodels_margeff(frame, workload):
    result = fit_statsmodels_result(frame, workload)

    def call():
        effects = result.get_margeff()
        return effects.margeff, effects.margeff_se

    return call


def time_mlreg_covariance(cov_type, **options):
    def prepare(frame, workload):
        result = fit_mlreg_result(frame, workload)
        return lambda: (result.with_cov(cov_type, **options).bse, None)

    return prepare


def prepare_statsmodels_covariance(frame, workload):
    """The sandwich functions need no second fit, unlike ``fit(cov_type=...)``."""
    from statsmodels.stats.sandwich_covariance import cov_cluster, cov_white_simple

    result = fit_statsmodels_result(frame, workload)

    def call():
        if not workload.cluster_count:
            return np.diag(cov_white_simple(result, use_correction=False)) ** 0.5, None
        groups = frame["cluster"].to_numpy()
        variances = np.diag(cov_cluster(result, groups, use_correction=False))
        return np.sqrt(
            variances * workload.cluster_count / (workload.cluster_count - 1)
        ), None

    return call


def prepare_mlreg_drop1(frame, workload):
    result = fit_mlreg_result(frame, workload)
    return lambda: (result.drop1().loc[workload.numeric_names, "statistic"], None)


def prepare_mlreg_profile(frame, workload):
    result = fit_mlreg_result(frame, workload)
    # A result caches its intervals, so each call creates a new result.
    return lambda: (result.with_cov().conf_int(method="profile"), None)


def time_import(module):
    """Time a new interpreter that only imports a module."""

    def call():
        subprocess.run([sys.executable, "-c", f"import {module}"], check=True)

    return lambda frame, workload: call


def prepare_single_copy(frame, workload):
    """Copy the numeric columns, and factorise the text columns."""

    def call():
        frame[["y", *workload.numeric_names]].copy()
        for name in workload.factor_names:
            pd.factorize(frame[name])

    return call


def prepare_single_pass(frame, workload):
    """A logit's value, gradient and Hessian in the numeric columns, with no checks."""
    from threadpoolctl import ThreadpoolController

    from mlreg.compute.parallel import get_threads

    x, y = (
        np.ascontiguousarray(to_floats(frame, workload.numeric_names).T),
        to_floats(frame, "y"),
    )
    beta = np.full(workload.column_count, 0.01)
    block_size = min(16_000, 800_000 // workload.column_count)
    blocks = [
        slice(start, start + block_size) for start in range(0, len(y), block_size)
    ]
    blas, pool = ThreadpoolController(), ThreadPoolExecutor(get_threads())

    def evaluate_block(rows):
        eta = beta @ x[:, rows]
        q = 1 / (1 + np.exp(eta))
        z = x[:, rows] * np.sqrt(q * (1 - q))
        return y[rows] @ eta + np.log(q).sum(), x[:, rows] @ (y[rows] - 1 + q), z @ z.T

    def call():
        if len(blocks) == 1:
            evaluate_block(blocks[0])
        else:
            with blas.limit(limits=1):
                list(pool.map(evaluate_block, blocks))

    return call
