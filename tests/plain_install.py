"""Check a plain install: fit, summarise, predict and save, with text columns.

``.ci/run`` runs this script in an environment that has no optional dependency.
"""

import importlib.util
import math
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import mlreg

OPTIONAL_PACKAGES = ("pyarrow", "polars", "dask", "matplotlib")

installed = [name for name in OPTIONAL_PACKAGES if importlib.util.find_spec(name)]
assert not installed, f"The environment must not have {installed}."

# The model is saturated, so its predictions are the proportions of the groups.
data = pd.DataFrame(
    {
        "city": ["Bern"] * 4 + ["Zürich"] * 4 + [None],
        "answer": ["yes", "no", "no", "no", "yes", "yes", "yes", "no", "yes"],
    }
)
result = mlreg.Logit.from_formula("answer ~ city", data).fit()
assert math.isclose(result.params["city[T.Zürich]"], math.log(9), rel_tol=1e-7)
assert "city[T.Zürich]" in result.summary().as_text()

with tempfile.TemporaryDirectory() as output_directory:
    result.save(path := Path(output_directory, "result.json"))
    loaded = mlreg.load(path)
assert loaded.summary().as_text() == result.summary().as_text()

new_data = pd.DataFrame({"city": ["Zürich", "Bern", None]})
for fitted in result, loaded:
    np.testing.assert_allclose(fitted.predict(new_data), [0.75, 0.25, np.nan], 1e-7)
