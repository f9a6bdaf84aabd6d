"""Each model's log-likelihood and its derivatives, as functions of one row.

Importing a built-in likelihood registers it for saving and loading.
"""

from mlreg.likelihoods.base import Derivatives, Escape, Information, Likelihood
from mlreg.likelihoods.binary import (
    BinaryLikelihood,
    BinomialLikelihood,
    ProportionLikelihood,
    ScaledBinaryLikelihood,
)
from mlreg.likelihoods.categorical import MultinomialLikelihood, OrderedLikelihood
from mlreg.likelihoods.continuous import CensoredLikelihood, NormalLikelihood
from mlreg.likelihoods.count import NegativeBinomialLikelihood, PoissonLikelihood
from mlreg.likelihoods.function import BinaryFunctionLikelihood, FunctionLikelihood

__all__ = [
    "BinaryFunctionLikelihood",
    "BinaryLikelihood",
    "BinomialLikelihood",
    "CensoredLikelihood",
    "Derivatives",
    "Escape",
    "FunctionLikelihood",
    "Information",
    "Likelihood",
    "MultinomialLikelihood",
    "NegativeBinomialLikelihood",
    "NormalLikelihood",
    "OrderedLikelihood",
    "PoissonLikelihood",
    "ProportionLikelihood",
    "ScaledBinaryLikelihood",
]
