"""Test data, and design matrices as frames, for the tests of formulas."""

import numpy as np
import pandas as pd

from mlreg.formula.inputs import read_new_data
from mlreg.models.problem_builder import build_model_frame


def create_data(row_count=60, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "y": rng.normal(size=row_count),
            "x": rng.normal(size=row_count),
            "z": rng.uniform(1, 5, row_count),
            "k": rng.permutation(np.arange(row_count) % 4 + 1),
            "g": rng.permutation(np.resize(list("abc"), row_count)),
            "h": rng.permutation(np.resize(list("pqrstuvw"), row_count)),
            "b": rng.permutation(np.arange(row_count) % 2 == 0),
        }
    )


def get_design(model_frame, key=""):
    """Return a design matrix of `model_frame` as a DataFrame."""
    names = list(model_frame.design_specs[key].column_names)
    return pd.DataFrame(model_frame.designs[key].to_dense().T, model_frame.index, names)


def build_design(formula, data, **options):
    return get_design(build_model_frame(formula, data, **options))


def build_new_design(spec, data):
    """Return the design of the complete rows of new data."""
    new = read_new_data({"": spec}, data)
    return spec.build_matrix(new.variables, len(new)).to_dense().T
