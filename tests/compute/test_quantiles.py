"""Sorting and radix selection give the order statistics of the repeated values."""

import numpy as np
from numpy.testing import assert_array_equal

from mlreg.compute import quantiles


def test_weights_are_equivalent_to_repeated_values(monkeypatch):
    monkeypatch.setattr(quantiles, "BINS_PER_RANK", 2)
    rng = np.random.default_rng(0)
    values, counts = rng.normal(size=300).round(2), rng.integers(1, 4, 300)
    repeated, weights = values.repeat(counts), counts.astype(float)
    ranks = np.array([0.0, 7, 250, len(repeated) - 1])
    expected = np.sort(repeated)[ranks.astype(int)]
    for actual in (
        quantiles.compute_order_statistics(repeated, ranks, None),
        quantiles.compute_order_statistics(values, ranks, weights),
        quantiles.select_order_statistics(ranks, lambda build: build(values, weights)),
    ):
        assert_array_equal(actual, expected)
