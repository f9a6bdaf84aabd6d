"""Any model, formula and frame give a valid result or raise MLRegError."""

import warnings

import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from mlreg import LinearML, Logit, MLRegError, MLRegWarning, Probit
from tests.formula.test_properties import SEARCH_SETTINGS

TERMS = "x z g x:z x:g g*z I(x^2) log(z) C(z) poly(x,2) ns(x,2) scale(x) offset(z) 0"
CELL_VALUES = {
    "y": [0, 1],
    "x": [-2.0, -1.0, 0.0, 0.5, 1.0, 3.0, 1e4, np.nan],
    "z": [1, 2, 3],
    "g": ["a", "a", "b", "b", "c", None],
    "w": [0, 1, 1, 2, 50],
}
rows = st.fixed_dictionaries(
    {name: st.sampled_from(c) for name, c in CELL_VALUES.items()}
)
frames = st.integers(1, 24).flatmap(lambda n: st.lists(rows, min_size=n, max_size=n))
terms = st.lists(st.sampled_from(TERMS.split()), min_size=1, max_size=3)
options = st.sampled_from(
    [{}, {"freq_weights": "w"}, {"sampling_weights": "w"}, {"subset": "z > 1"}]
)
models = st.sampled_from(
    [
        (Logit, {}),
        (Probit, {}),
        (Logit, {"penalty": "firth"}),
        (LinearML, {}),
        (LinearML, {"small_sample": True}),
    ]
)


@SEARCH_SETTINGS
@given(models, terms, frames, options)
def test_random_fit_renders_summary_and_predicts_training_rows(
    model, terms, rows, options
):
    (model_class, fit_options), data = model, pd.DataFrame(rows)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", MLRegWarning)
        try:
            unfitted = model_class.from_formula(
                "y ~ " + " + ".join(terms), data, **options
            )
            result = unfitted.fit(**fit_options)
        except MLRegError:
            return
        summary = result.summary()
        assert all(name in summary.as_text() for name in result.params.index)
        assert "<table" in summary.as_html()
        fitted = result.fittedvalues
        assert np.isfinite(fitted).all()
        assert_allclose(result.predict(data.loc[fitted.index]), fitted, atol=1e-6)
