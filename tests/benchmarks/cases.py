"""The benchmark cases: each is a workload and its implementations."""

from dataclasses import dataclass, replace

from tests.benchmarks import calls, fits, workloads
from tests.benchmarks.calls import time_fit
from tests.benchmarks.workloads import Workload


@dataclass(frozen=True)
class Case:
    """A workload, with a function that prepares each implementation's call.

    The first implementation is the reference for the output and the time. A string in
    place of a function is the name of one in peers.R.
    """

    workload: Workload
    implementations: dict


FITS = {
    "mlreg": time_fit(fits.fit_mlreg_formula),
    "mlreg-arrays": time_fit(fits.fit_mlreg_arrays),
    "statsmodels": time_fit(fits.fit_statsmodels_formula),
    "statsmodels-arrays": time_fit(fits.fit_statsmodels_arrays),
    "glum": time_fit(fits.fit_glum),
    "rustystats": time_fit(fits.fit_rustystats),
    "pyfixest": time_fit(fits.fit_pyfixest),
    "scikit-learn": time_fit(fits.fit_scikit_learn),
    "R-glm": "glm",
    "R-fixest": "fixest",
    "floor-copy": calls.prepare_single_copy,
    "floor-pass": calls.prepare_single_pass,
}
ARRAYS = "mlreg-arrays statsmodels-arrays"
NEED_NUMPY_DTYPES = "statsmodels R-glm R-fixest floor-copy floor-pass"


def build_fit_case(workload, excluded=""):
    assert set(excluded.split()) <= FITS.keys()
    return Case(workload, {k: v for k, v in FITS.items() if k not in excluded.split()})


def build_statsmodels_case(model):
    workload = Workload(500_000, model=model)
    return Case(
        workload, {name: FITS[name] for name in ["mlreg", "statsmodels-arrays"]}
    )


TALL = Workload(1_000_000)
MEDIUM = Workload(500_000)
POISSON = Workload(500_000, model="Poisson")
REFITTED = Workload(100_000, 10)
BASELINE_FIT = time_fit(fits.fit_mlreg_formula, compare=False)

GROUPS = {
    "main": {
        "small": build_fit_case(Workload(1_000, 6)),
        "tall": build_fit_case(TALL),
        "wide": build_fit_case(Workload(100_000, 200)),
        "factor": build_fit_case(
            Workload(500_000, 5, levels=(50, 200)), excluded=ARRAYS
        ),
    },
    "models": {
        "probit": build_fit_case(
            replace(TALL, model="Probit"), "glum rustystats scikit-learn"
        ),
        "linear": build_fit_case(replace(TALL, model="LinearML")),
        "poisson": build_fit_case(POISSON),
        "negative-binomial": build_statsmodels_case("NegativeBinomial"),
        "ordered-logit": build_statsmodels_case("OrderedLogit"),
        "ordered-probit": build_statsmodels_case("OrderedProbit"),
        "multinomial": build_statsmodels_case("MNLogit"),
        "no-derivatives": Case(
            POISSON,
            {
                "mlreg": FITS["mlreg"],
                "mlreg-numerical": time_fit(fits.fit_mlreg_without_derivatives),
            },
        ),
        "no-derivatives-2": Case(
            replace(MEDIUM, model="LinearML"),
            {
                "mlreg": time_fit(fits.build_location_scale_fit(analytic=True)),
                "mlreg-numerical": time_fit(
                    fits.build_location_scale_fit(analytic=False)
                ),
            },
        ),
    },
    "calls": {
        "predict": Case(
            TALL,
            {
                "mlreg": calls.time_predict(fits.fit_mlreg_result),
                "statsmodels": calls.time_predict(fits.fit_statsmodels_result),
            },
        ),
        "predict-one": Case(
            Workload(10_000),
            {
                "mlreg": calls.time_predict(fits.fit_mlreg_result, row_count=1),
                "statsmodels": calls.time_predict(
                    fits.fit_statsmodels_result, row_count=1
                ),
            },
        ),
        "margeff": Case(
            TALL,
            {
                "mlreg": calls.prepare_mlreg_margeff,
                "statsmodels": calls.prepare_statsmodels_margeff,
            },
        ),
        "hc0": Case(
            TALL,
            {
                "mlreg": calls.time_mlreg_covariance("HC0"),
                "mlreg-fit": BASELINE_FIT,
                "statsmodels": calls.prepare_statsmodels_covariance,
            },
        ),
        "hc3": Case(
            TALL,
            {"mlreg": calls.time_mlreg_covariance("HC3"), "mlreg-fit": BASELINE_FIT},
        ),
        "cluster": Case(
            replace(TALL, cluster_count=500),
            {
                "mlreg": calls.time_mlreg_covariance("cluster", groups="cluster"),
                "mlreg-fit": BASELINE_FIT,
                "statsmodels": calls.prepare_statsmodels_covariance,
            },
        ),
        "drop1": Case(REFITTED, {"mlreg": calls.prepare_mlreg_drop1, "R-glm": "drop1"}),
        "profile": Case(
            REFITTED, {"mlreg": calls.prepare_mlreg_profile, "R-glm": "profile"}
        ),
        "import": Case(
            Workload(0),
            {
                "mlreg": calls.time_import("mlreg"),
                "statsmodels": calls.time_import("statsmodels.formula.api"),
                "floor-pandas": calls.time_import("pandas"),
            },
        ),
    },
    "untuned": {
        "correlated": build_fit_case(
            replace(MEDIUM, transform=workloads.correlate_columns)
        ),
        "rare-events": build_fit_case(replace(MEDIUM, intercept=-5.0)),
        "sorted": build_fit_case(replace(MEDIUM, transform=workloads.sort_by_outcome)),
        "missing": build_fit_case(replace(MEDIUM, has_missing_values=True)),
        "nullable": build_fit_case(
            replace(MEDIUM, transform=workloads.to_nullable), NEED_NUMPY_DTYPES
        ),
        "arrow": build_fit_case(
            replace(MEDIUM, transform=workloads.to_arrow), NEED_NUMPY_DTYPES
        ),
        "polars": build_fit_case(
            replace(MEDIUM, transform=workloads.to_polars), NEED_NUMPY_DTYPES
        ),
        "spline": build_fit_case(Workload(500_000, 5, extra="spline"), ARRAYS),
        "slopes": build_fit_case(
            Workload(500_000, 5, levels=(50,), extra="slopes"), ARRAYS
        ),
        "cells": build_fit_case(
            Workload(500_000, 5, levels=(10, 20), extra="cells"), ARRAYS
        ),
        # A dense design would take 3 GB for each copy.
        "many-levels": build_fit_case(
            Workload(200_000, 5, levels=(2_000,)),
            f"{ARRAYS} statsmodels rustystats R-glm",
        ),
        "weights": build_fit_case(
            replace(MEDIUM, weights="w"), "mlreg-arrays statsmodels pyfixest"
        ),
        "ten-thousand": build_fit_case(Workload(10_000)),
        "ten-million": build_fit_case(Workload(10_000_000), "statsmodels R-glm"),
    },
}
CASES = {name: case for group in GROUPS.values() for name, case in group.items()}
