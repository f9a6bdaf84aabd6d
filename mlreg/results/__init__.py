"""The result objects, which label the arrays that the lower layers compute."""

from mlreg.results.compare import anova, compare
from mlreg.results.estimates import Estimates
from mlreg.results.loading import load
from mlreg.results.result import Result
from mlreg.results.subclasses import (
    BernoulliResult,
    BinaryFunctionResult,
    BinaryResult,
    CensoredResult,
    CountResult,
    FunctionResult,
    HeteroskedasticResult,
    LinearResult,
    LogitResult,
)

__all__ = [
    "BernoulliResult",
    "BinaryFunctionResult",
    "BinaryResult",
    "CensoredResult",
    "CountResult",
    "Estimates",
    "FunctionResult",
    "HeteroskedasticResult",
    "LinearResult",
    "LogitResult",
    "Result",
    "anova",
    "compare",
    "load",
]
