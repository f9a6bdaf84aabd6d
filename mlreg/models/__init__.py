"""`MLModel` and the public models: each is a likelihood plus its own options."""

from mlreg.models.base import MLModel
from mlreg.models.binary import Bernoulli, BinaryChoice, Logit, Probit
from mlreg.models.categorical import MNLogit, OrderedLogit, OrderedProbit
from mlreg.models.continuous import LinearML, Tobit
from mlreg.models.count import NegativeBinomial, Poisson

__all__ = [
    "Bernoulli",
    "BinaryChoice",
    "LinearML",
    "Logit",
    "MLModel",
    "MNLogit",
    "NegativeBinomial",
    "OrderedLogit",
    "OrderedProbit",
    "Poisson",
    "Probit",
    "Tobit",
]
