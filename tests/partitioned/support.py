"""The test table, its partitionings, and comparisons with in-memory fits."""

import uuid
from collections import Counter
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

dd = pytest.importorskip("dask.dataframe")


def create_table(row_count=600, seed=0):
    """Return rows sorted by `g`, so that most partitions lack most of its levels."""
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=row_count), rng.uniform(1, 5, row_count)
    g = np.sort(rng.choice(["a", "B", "c", "d"], row_count))
    firm = rng.integers(40, size=row_count)
    predictor = 0.7 * x - 0.3 * z + 0.5 * (g == "c") + 0.5 + np.sin(firm) / 2
    latent = predictor + rng.logistic(size=row_count)
    trials = rng.integers(0, 6, row_count)
    table = pd.DataFrame(
        {
            "x": x,
            "z": z,
            "g": g,
            "k": rng.integers(4, size=row_count),
            "year": rng.integers(1990, 2020, row_count),
            "firm": firm,
            "y": (latent > 0).astype(int),
            "answer": np.where(latent > 0, "yes", "no"),
            "level": latent,
            "hours": latent.clip(min=0),
            "grade": np.digitize(latent, [-1, 0.5, 2]),
            "count": rng.poisson(np.exp(predictor / 2) * rng.gamma(2, size=row_count)),
            "trials": trials,
            "successes": rng.binomial(trials, 1 / (1 + np.exp(-predictor))),
            "repeats": rng.integers(0, 4, row_count),
            "w": rng.uniform(0.5, 3, row_count),
        },
        index=np.arange(row_count) * 2 + 1000,
    )
    table.iloc[5::50, 0] = np.nan
    return table


TABLE = create_table()


def split_table(table, fractions=(0.2, 0.2, 0.21, 0.7)):
    """Split `table` at `fractions` of its length. A repeat gives an empty partition."""
    ends = [0, *(round(fraction * len(table)) for fraction in fractions), len(table)]
    return build_dask_frame([table.iloc[a:b] for a, b in pairwise(ends)])


def build_dask_frame(partitions):
    """Return a Dask frame of exactly these `partitions`, whatever their dtypes."""
    meta = partitions[0].iloc[:0]
    return dd.from_map(
        lambda i: partitions[i],
        range(len(partitions)),
        meta=meta,
        enforce_metadata=False,
    )


class RecordingSource:
    """Two partitions that record the columns that each read requests."""

    def __init__(self, table):
        self.table, self.reads = table, []
        self.name = uuid.uuid4().hex  # Dask deduplicates sources with equal tokens.

        def read_partition(i, columns=None):
            columns = list(self.table.columns) if columns is None else columns
            self.reads.append(frozenset(columns))
            return self.table[columns].iloc[i::2]

        self.frame = dd.from_map(read_partition, [0, 1], meta=table.iloc[:0])

    def pop_pass_counts(self):
        counts, self.reads = Counter(self.reads), []
        return {" ".join(sorted(names)): n / 2 for names, n in counts.items()}


def assert_close(actual, expected):
    assert_allclose(np.asarray(actual, float), expected, rtol=1e-9, atol=1e-11)


def assert_same_fit(actual, expected):
    assert list(actual.params.index) == list(expected.params.index)
    assert (actual.nobs, actual.n_dropped) == (expected.nobs, expected.n_dropped)
    assert_close(actual.params, expected.params)
    assert_close(actual.cov_params(full=True), expected.cov_params(full=True))
    assert_close(actual.llf, expected.llf)


def fit_on_both_backends(model, formula, table=TABLE, fit=None, data=None, **options):
    """Fit on partitions and in memory."""
    data = split_table(table) if data is None else data
    return [
        model.from_formula(formula, source, **options).fit(**(fit or {}))
        for source in (data, table)
    ]
