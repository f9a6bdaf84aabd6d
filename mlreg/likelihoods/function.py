"""Likelihoods that a user defines as one function of a frame and named parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import combinations_with_replacement
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, DTypeLike

from mlreg._typing import Floats, Ints, Predictors, RowIndexer, ValuesByName
from mlreg.likelihoods.base import Bounds, Information, Likelihood, validate_row_values
from mlreg.likelihoods.binary import IndicatorLikelihood, ProportionLikelihood
from mlreg.likelihoods.row_independence import check_frame_function


@dataclass(frozen=True, eq=False)
class FrameRows:
    """The `y` of a `FunctionLikelihood`: a selection of the rows of a frame.

    It is indexed like an array, without copying or slicing `frame`.
    """

    frame: pd.DataFrame
    row_indices: Ints
    outcomes: Floats

    ndim = 1

    @property
    def shape(self) -> tuple[int]:
        """The row count, as a 1-tuple."""
        return (len(self.row_indices),)

    def __getitem__(self, rows: RowIndexer) -> Self:
        return type(self)(self.frame, self.row_indices[rows], self.outcomes[rows])

    def __array__(self, dtype: DTypeLike | None = None, copy: object = None) -> Floats:
        return np.array([self.outcomes, self.row_indices], dtype)

    def take(self, rows: Ints, axis: int) -> Self:
        """Select `rows`, like `ndarray.take`."""
        return self[rows]


class FunctionLikelihood(Likelihood):
    """The log-likelihood ``function(data, **params)``.

    Every parameter is a constant ancillary predictor. In memory, `function` always
    receives all rows, so one row's value may depend on others, as with a lag.
    """

    n_predictors = 0
    saved_name = "function"

    def __init__(
        self, function: Callable[..., ArrayLike], start: ValuesByName, bounds: Bounds
    ) -> None:
        self.function, self.start = function, start
        self.ancillary = dict.fromkeys(start, "real")
        self.ancillary_bounds = bounds

    def loglike(self, y: FrameRows, eta: object, /, **params: float) -> Floats:
        return self.evaluate_frame(y.frame, params)[y.row_indices]

    def moments(self, y: FrameRows, eta: object, /, **params: float) -> ValuesByName:
        return self.start

    def evaluate_frame(self, data: pd.DataFrame, params: ValuesByName) -> Floats:
        """Call `function` on `data`. Return NaN if `params` are out of bounds."""
        for name, (low, high) in self.ancillary_bounds.items():
            if not low <= params[name] <= high:
                return np.full(len(data), np.nan)
        values = self.function(data.copy(deep=False), **params)
        return validate_row_values(values, len(data), "The function")

    def evaluate_partition(self, data: pd.DataFrame, params: ValuesByName) -> Floats:
        """Call `function` on a partition, and raise an error unless it is row-wise."""
        values = self.evaluate_frame(data, params)
        check_frame_function(partial(self.evaluate_frame, params=params), data, values)
        return values


class BinaryFunctionLikelihood(FunctionLikelihood, IndicatorLikelihood):
    """A 0/1 response, where `function` returns P(y = 1).

    The mean depends on the frame, so it takes `y` instead of `eta`.
    """

    saved_name = "binary_function"
    null_likelihood = ProportionLikelihood()

    def loglike(self, y: FrameRows, eta: object, /, **params: float) -> Floats:
        p = self.mean(y, **params)
        return np.log(np.where(y.outcomes, p, 1 - p))

    def mean(self, y: FrameRows, /, **params: float) -> Floats:
        return self.evaluate_frame(y.frame, params)[y.row_indices]

    def get_outcome(self, y: FrameRows) -> tuple[Floats, float]:
        return y.outcomes, 1.0

    def expected_information(
        self, y: FrameRows, eta: object, /, **params: float
    ) -> Information:
        def compute_mean(predictors: Predictors) -> Floats:
            return self.mean(y, **self.build_arguments(predictors)[1])

        values = [params[name] for name in self.ancillary]
        p, gradient, _ = self.differentiate_numerically(compute_mean, values, False)
        weight = 1 / np.where(p * (1 - p) > 0, p * (1 - p), np.inf)
        pairs = combinations_with_replacement(range(len(gradient)), 2)
        return {(i, j): weight * gradient[i] * gradient[j] for i, j in pairs}

    def evaluate_frame(self, data: pd.DataFrame, params: ValuesByName) -> Floats:
        """Call `function` on `data`. Values outside [0, 1] become NaN."""
        p = super().evaluate_frame(data, params)
        return np.where((p < 0) | (p > 1), np.nan, p)
