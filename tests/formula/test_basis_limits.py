"""Oversized polynomial and spline bases are rejected before they are computed."""

import numpy as np
import pandas as pd
import pytest

from mlreg import FormulaError, LinearML
from tests.partitioned.support import split_table

DATA = pd.DataFrame(np.random.default_rng(0).normal(size=(6000, 3)), columns=[*"xyz"])


@pytest.mark.parametrize("convert", [pd.DataFrame, split_table])
@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("poly(x, 5000)", "degree is 5,000, and the limit is 100"),
        ("bs(x, degree=500)", "degree is 500, and the limit is 100"),
        ("poly(x, z, degree=50)", "1,325 columns, and the limit is 1,000"),
        ("bs(x, df=5000)", "5,000 columns, and the limit is 1,000"),
        ("ns(x, knots=seq(-1, 1, length.out=2000))", "2,001 columns"),
        ("cr(x, df=5000)", "5,000 columns"),
        ("te(cr(x, df=50), cr(z, df=50))", "2,500 columns"),
    ],
)
def test_large_basis_is_rejected(term, message, convert):
    with pytest.raises(FormulaError, match=message):
        LinearML.from_formula(f"y ~ {term}", convert(DATA))
