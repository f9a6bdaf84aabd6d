"""One fit of every kind, and the outputs that it must reproduce after loading.

``python -m tests.results.serialization.cases tests/results/serialization/versionN``
writes the fixtures of the current format version, N. Those of a released version are
never rewritten. They contain the names `kilos`, `chance` and `Weibull`, which therefore
can't change.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special, stats

import mlreg
from mlreg import (
    Bernoulli,
    BinaryChoice,
    LinearML,
    Logit,
    MLModel,
    MNLogit,
    NegativeBinomial,
    OrderedLogit,
    OrderedProbit,
    Poisson,
    Probit,
    Tobit,
)
from tests.support import load_dataset


class Weibull(mlreg.Likelihood):
    ancillary = {"shape": "positive"}  # noqa: RUF012

    def loglike(self, y, eta, shape):
        z = shape * (np.log(y) - eta)
        return np.log(shape / y) + z - np.exp(z)

    def mean(self, eta, shape):
        return np.exp(eta) * special.gamma(1 + 1 / shape)


def kilos(pounds):
    return pounds * 0.4536


def chance(data, a, b):
    return special.expit(a + b * data.age)


def compute_normal_loglike(data, mu, sd):
    return stats.norm.logpdf(data.age, mu, sd)


NAMESPACE = {"Weibull": Weibull, "kilos": kilos, "chance": chance}
CLUSTER_OPTIONS = {"cov_type": "cluster", "cov_kwds": {"groups": "age"}}


def create_case(model, formula, data="birthwt", fit_options=None, **options):
    return data, lambda df: model.from_formula(formula, df, **options).fit(
        **fit_options or {}
    )


CASES = {
    "logit": create_case(Logit, "low ~ factor(race) * smoke + ns(age, 3) + kilos(lwt)"),
    "clustered": create_case(
        Logit, "low ~ scale(lwt) + C(race, Sum)", fit_options=CLUSTER_OPTIONS
    ),
    "firth": create_case(Logit, "low ~ age + C(ftv)", fit_options={"penalty": "firth"}),
    "separated": create_case(Logit, "low ~ age + C(ftv)"),
    "collinear": create_case(
        Probit, "low ~ lwt + I(2 * lwt) + poly(age + 2000, 3, raw=T)"
    ),
    "trials": create_case(Logit, "cbind(ncases, ncontrols) ~ agegp + alcgp", "esoph"),
    "sampled": create_case(Probit, "low ~ smoke + cut(age, 3)", sampling_weights="lwt"),
    "scaled": create_case(
        Probit, "inlf ~ educ + age", "mroz", ancillary={"scale": "~ exper"}
    ),
    "cloglog": create_case(
        BinaryChoice, "low ~ age + offset(-log(lwt))", link="cloglog"
    ),
    "student": create_case(BinaryChoice, "low ~ age", link=stats.t(4)),
    "bernoulli": create_case(Bernoulli, "low ~ ftv"),
    "linear": create_case(
        LinearML,
        "log(bwt) ~ bs(age, 4)",
        fit_options={"small_sample": True},
        var_weights="lwt",
    ),
    "heteroskedastic": create_case(
        LinearML, "bwt ~ age", ancillary={"sigma2": "~ smoke"}
    ),
    "poisson": create_case(
        Poisson, "Claims ~ Group + Age", "insurance", exposure="Holders"
    ),
    "negative_binomial": create_case(NegativeBinomial, "Days ~ Eth + Age", "quine"),
    "on_bound": create_case(NegativeBinomial, "race ~ age"),
    "ordered_logit": create_case(
        OrderedLogit, "Sat ~ Infl", "housing", freq_weights="Freq"
    ),
    "ordered_probit": create_case(OrderedProbit, "rating ~ age + children", "affairs"),
    "multinomial": create_case(MNLogit, "race ~ age + smoke"),
    "tobit": create_case(Tobit, "affairs ~ age + rating", "affairs", right=12),
    "weibull": create_case(MLModel, "bwt ~ smoke", likelihood=Weibull()),
    "arrays": ("birthwt", lambda df: Logit(df.low, df[["age", "lwt"]]).fit()),
    "function": (
        "birthwt",
        lambda df: MLModel.from_function(
            compute_normal_loglike,
            df,
            start={"mu": 20.0, "sd": 5.0},
            bounds={"sd": (0, None)},
        ).fit(),
    ),
    "binary_function": (
        "birthwt",
        lambda df: BinaryChoice.from_function(
            chance, df, endog="low", start={"a": 0.0, "b": 0.0}
        ).fit(),
    ),
}


def fit_and_save(name, output_directory):
    """Fit a case and save it, ignoring the warnings that some are expected to give."""
    data, fit = CASES[name]
    with warnings.catch_warnings(action="ignore", category=mlreg.MLRegWarning):
        result = fit(load_dataset(data))
        result.save(Path(output_directory) / f"{name}.json")
    return result


def compute_outputs(name, result):
    """Return the outputs that need no training data, as lists of numbers."""
    # The last coefficient with a standard error, tested against a feasible value.
    last_name = result.params[result.bse > 0].index[-1]
    outputs = {
        "table": result.summary_frame(),
        "ancillary": result.ancillary,
        "fit": [result.llf, result.aic, result.nobs],
        "wald": result.wald_test(
            (1.0 * (result.params.index == last_name), 0.3)
        ).statistic,
    }
    if name != "function":
        new_data = load_dataset(CASES[name][0]).iloc[::30].head(7)
        outputs["predict"] = result.predict(new_data)
        outputs["intervals"] = result.get_prediction(new_data).summary_frame()
        outputs["null"] = [result.llnull, result.df_model, result.pseudo_r2()]
    return {
        k: np.ravel(pd.DataFrame(np.atleast_1d(v))).tolist() for k, v in outputs.items()
    }


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    output_directory.mkdir()
    outputs = {
        name: compute_outputs(name, fit_and_save(name, output_directory))
        for name in CASES
    }
    (output_directory / "answers.txt").write_text(json.dumps(outputs) + "\n")
