"""Maximum-likelihood regression from formulas.

>>> from mlreg import Logit, datasets
>>> Logit.from_formula("inlf ~ educ + age", datasets.load("mroz")).fit().summary()
"""

from mlreg import datasets
from mlreg.compute.parallel import get_threads, set_threads
from mlreg.errors import (
    CollinearityWarning,
    ConvergenceError,
    DataError,
    FormulaError,
    MLRegError,
    MLRegWarning,
    OverdispersionWarning,
    SeparationError,
    SeparationWarning,
)
from mlreg.inference.wald import Test
from mlreg.likelihoods import Derivatives, Likelihood
from mlreg.models import (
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
from mlreg.report.estimates import Summary
from mlreg.results import (
    CountResult,
    Estimates,
    LinearResult,
    LogitResult,
    Result,
    anova,
    compare,
    load,
)

__version__ = "0.2.0"

__all__ = [
    "Bernoulli",
    "BinaryChoice",
    "CollinearityWarning",
    "ConvergenceError",
    "CountResult",
    "DataError",
    "Derivatives",
    "Estimates",
    "FormulaError",
    "Likelihood",
    "LinearML",
    "LinearResult",
    "Logit",
    "LogitResult",
    "MLModel",
    "MLRegError",
    "MLRegWarning",
    "MNLogit",
    "NegativeBinomial",
    "OrderedLogit",
    "OrderedProbit",
    "OverdispersionWarning",
    "Poisson",
    "Probit",
    "Result",
    "SeparationError",
    "SeparationWarning",
    "Summary",
    "Test",
    "Tobit",
    "anova",
    "compare",
    "datasets",
    "get_threads",
    "load",
    "set_threads",
]
