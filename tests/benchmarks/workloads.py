"""Seeded data, and the model that every implementation fits to it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import expit

#: Below this, some workloads would be separated.
MIN_ROWS = 5_000
ROWS_PER_LEVEL = 100

EXTRA_TERMS = {
    None: [],
    "spline": ["bs(s, df=6)"],
    "slopes": ["s", "g0:s"],
    "cells": ["g0:g1"],
}


@dataclass(frozen=True)
class Workload:
    """A response y, numeric columns x0, x1, ..., and text factors g0, g1, ..."""

    row_count: int
    column_count: int = 20
    model: str = "Logit"
    levels: tuple[int, ...] = ()
    extra: str | None = None  # A key of EXTRA_TERMS.
    intercept: float = -0.3
    weights: str | None = None
    cluster_count: int = 0
    has_missing_values: bool = False
    transform: Callable | None = None  # Applied to the generated frame.

    @property
    def numeric_names(self):
        return [f"x{i}" for i in range(self.column_count)]

    @property
    def factor_names(self):
        return [f"g{i}" for i in range(len(self.levels))]

    @property
    def terms(self):
        return self.numeric_names + self.factor_names + EXTRA_TERMS[self.extra]

    @property
    def formula(self):
        return "y ~ " + " + ".join(self.terms)

    def scale_rows(self, scale):
        """Return the workload with `scale` times the rows, and limit its levels."""
        row_count = max(round(self.row_count * scale), min(self.row_count, MIN_ROWS))
        max_level_count = row_count // ROWS_PER_LEVEL
        if self.extra == "cells":
            max_level_count = int(max_level_count**0.5)
        return replace(
            self,
            row_count=row_count,
            levels=tuple(min(n, max_level_count) for n in self.levels),
        )

    def __str__(self):
        suffix = "".join(f" + {n:,} levels" for n in self.levels)
        return f"{self.model}, {self.row_count:,} × {self.column_count}{suffix}"

    def generate_columns(self):
        """Return plain arrays, which any version of NumPy can read from a file."""
        rng = np.random.default_rng(1)
        x = rng.standard_normal((self.column_count, self.row_count))
        slopes = np.linspace(-1.5, 1.5, self.column_count) / np.sqrt(self.column_count)
        eta = self.intercept + slopes @ x
        if self.has_missing_values:
            x[:3][rng.random((3, self.row_count)) < 0.02] = np.nan
        columns = dict(zip(self.numeric_names, x, strict=True))
        for name, count in zip(self.factor_names, self.levels, strict=True):
            codes = rng.integers(count, size=self.row_count)
            columns[name] = np.array([f"l{i:04}" for i in range(count)])[codes]
            eta += rng.normal(0, 0.3, count)[codes]
        if self.extra in ("spline", "slopes"):
            columns["s"] = rng.uniform(-2, 2, self.row_count)
            eta += np.sin(columns["s"]) / 2
        if self.weights:
            columns[self.weights] = rng.integers(1, 5, self.row_count)
        if self.cluster_count:
            columns["cluster"] = rng.integers(self.cluster_count, size=self.row_count)
        return {"y": RESPONSES[self.model](rng, eta), **columns}

    def build_frame(self, columns):
        frame = pd.DataFrame(dict(columns))
        return self.transform(frame) if self.transform else frame


def _draw_multinomial(rng, eta):
    utilities = np.outer([0, 0.5, -0.5, 1], eta) + rng.gumbel(size=(4, len(eta)))
    return utilities.argmax(axis=0)


RESPONSES = {
    "Logit": lambda rng, eta: rng.binomial(1, expit(eta)),
    "Probit": lambda rng, eta: (rng.normal(eta) > 0).astype(int),
    "LinearML": lambda rng, eta: rng.normal(eta),
    "Poisson": lambda rng, eta: rng.poisson(np.exp(eta / 2)),
    "NegativeBinomial": lambda rng, eta: rng.poisson(rng.gamma(2, np.exp(eta / 2) / 2)),
    "OrderedLogit": lambda rng, eta: np.digitize(rng.logistic(eta), [-1, 0, 1]),
    "OrderedProbit": lambda rng, eta: np.digitize(rng.normal(eta), [-1, 0, 1]),
    "MNLogit": _draw_multinomial,
}


def correlate_columns(frame):
    """Give the columns correlations of 0.95, large means and scales of 0.01 to 100."""
    x = frame.drop(columns="y")
    x = x.add(x.sum(axis="columns") * 0.93, axis="index") + 20
    return frame.assign(**(x * np.logspace(-2, 2, x.shape[1])))


def sort_by_outcome(frame):
    return frame.sort_values(["y", "x0"], ignore_index=True)


def to_nullable(frame):
    return frame.convert_dtypes()


def to_arrow(frame):
    return frame.convert_dtypes(dtype_backend="pyarrow")


def to_polars(frame):
    import polars as pl

    return pl.from_pandas(frame)
