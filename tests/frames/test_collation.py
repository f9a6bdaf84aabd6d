"""Text levels sort as those of R's factor() in an English locale."""

import numpy as np
import pytest

from mlreg import LinearML
from mlreg.frames.factor import compute_sort_key
from tests.support import load_reference

R_LEVELS = load_reference("collation")


@pytest.mark.parametrize("alphabet", R_LEVELS)
def test_sort_key_matches_r(alphabet):
    expected = R_LEVELS[alphabet]
    assert sorted(set(expected), key=compute_sort_key) == expected


def test_reference_level_matches_r():
    labels = ["young", "<5 years", "10+ years", "_other"] * 3
    result = LinearML.from_formula("y ~ g", {"g": labels, "y": np.arange(12.0)}).fit()
    expected = ["g[T.<5 years]", "g[T.10+ years]", "g[T.young]"]
    assert list(result.params.index[1:]) == expected
