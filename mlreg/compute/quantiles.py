"""Weighted order statistics: by sorting in memory, or by radix selection in passes.

Ranks count from 0, and a value of weight w occupies an interval of ranks of length w.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Self

import numpy as np

from mlreg._typing import Floats, Ints

#: The maximum number of histogram bins for each requested rank.
BINS_PER_RANK = 4096
#: This limit bounds the size of a pass's partial results.
_MAX_HISTOGRAMS_PER_PASS = 256
_SIGN_BIT = np.uint64(1 << 63)

#: Builds the histogram of one partition from its values and weights.
type HistogramBuilder = Callable[[Floats, Floats], RadixHistogram]
#: The key prefixes that contain the requested ranks, and their shift (None: all keys).
type _Candidates = tuple[np.ndarray, int] | None


def find_rank_indices(weights: Floats, ranks: Floats) -> Ints:
    """Return the index at each of `ranks`, given the sorted values' weights."""
    return np.searchsorted(np.cumsum(weights)[:-1], ranks, "right")


def compute_order_statistics(
    values: Floats, ranks: Floats, weights: Floats | None
) -> Floats:
    """Return the values at `ranks` of an array in memory."""
    if weights is None:
        indices = ranks.astype(np.intp)
        return np.partition(values, indices)[indices]
    order = np.argsort(values)
    return values[order[find_rank_indices(weights[order], ranks)]]


@dataclass(frozen=True)
class RadixHistogram:
    """Weighted `counts` of the prefixes ``key >> shift``, in at most `max_bins` bins.

    `shift` is minimal, so the histogram is independent of how the keys were
    partitioned. It is exact if `shift` is 0.
    """

    bins: np.ndarray
    counts: np.ndarray
    shift: int
    max_bins: int

    @classmethod
    def from_keys(
        cls, keys: np.ndarray, counts: np.ndarray, max_bins: int, shift: int = 0
    ) -> Self:
        """Count `keys`, which are already shifted right by `shift` bits."""
        bins, bin_indices = np.unique(keys, return_inverse=True)
        bin_counts = np.bincount(bin_indices, counts, len(bins))
        if len(bins) <= max_bins:
            return cls(bins, bin_counts, shift, max_bins)
        # Adjacent bins merge when their highest differing bit is shifted out.
        differing_bits = bins[1:] ^ bins[:-1]
        bit_count = int(np.partition(differing_bits, -max_bins)[-max_bins]).bit_length()
        prefixes = bins >> np.uint64(bit_count)
        return cls.from_keys(prefixes, bin_counts, max_bins, shift + bit_count)

    def __add__(self, other: Self) -> Self:
        shift = max(self.shift, other.shift)
        keys = [hist.bins >> np.uint64(shift - hist.shift) for hist in (self, other)]
        counts = np.concatenate([self.counts, other.counts])
        return self.from_keys(np.concatenate(keys), counts, self.max_bins, shift)


def select_order_statistics(
    ranks: Floats, run_pass: Callable[[HistogramBuilder], RadixHistogram]
) -> Floats:
    """Return the values at `ranks`, by refining their histogram bins in each pass.

    ``run_pass(builder)`` sums ``builder(values, weights)`` over all partitions.
    """
    return select_order_statistics_by_key(
        {0: ranks}, lambda builders: [run_pass(builders[0])]
    )[0]


def select_order_statistics_by_key[Key: Hashable](
    ranks: Mapping[Key, Floats],
    run_pass: Callable[[Mapping[Key, HistogramBuilder]], Sequence[RadixHistogram]],
) -> dict[Key, Floats]:
    """Apply `select_order_statistics` to several sets of values in shared passes."""
    statistics = {}
    # For each key: the ranks among the candidate values, and the candidates' prefixes.
    pending_by_key: dict[Key, tuple[Floats, _Candidates]]
    pending_by_key = {key: (key_ranks, None) for key, key_ranks in ranks.items()}
    while batch := dict(islice(pending_by_key.items(), _MAX_HISTOGRAMS_PER_PASS)):
        builders = {
            key: partial(_build_histogram, candidates, BINS_PER_RANK * len(key_ranks))
            for key, (key_ranks, candidates) in batch.items()
        }
        for key, histogram in zip(batch, run_pass(builders), strict=True):
            key_ranks, _ = pending_by_key.pop(key)
            indices = find_rank_indices(histogram.counts, key_ranks)
            if not histogram.shift:
                statistics[key] = _decode_sort_keys(histogram.bins[indices])
                continue
            excluded_counts = histogram.counts.copy()
            excluded_counts[indices] = 0
            candidates = histogram.bins[indices], histogram.shift
            candidate_ranks = key_ranks - np.cumsum(excluded_counts)[indices]
            pending_by_key[key] = candidate_ranks, candidates
    return statistics


def _build_histogram(
    candidates: _Candidates, max_bins: int, values: Floats, weights: Floats
) -> RadixHistogram:
    keys = _encode_sort_keys(values)
    if candidates is not None:
        prefixes, shift = candidates
        is_candidate = np.isin(keys >> np.uint64(shift), prefixes)
        keys, weights = keys[is_candidate], weights[is_candidate]
    return RadixHistogram.from_keys(keys, weights, max_bins)


def _encode_sort_keys(values: Floats) -> np.ndarray:
    """Return unsigned integers that sort in the same order as `values`."""
    bits = (values + 0.0).view(np.uint64)  # The addition converts -0.0 to 0.0.
    return np.where(bits >= _SIGN_BIT, ~bits, bits | _SIGN_BIT)


def _decode_sort_keys(keys: np.ndarray) -> Floats:
    return np.where(keys >= _SIGN_BIT, keys ^ _SIGN_BIT, ~keys).view(float)
