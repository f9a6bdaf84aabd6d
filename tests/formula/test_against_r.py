"""Design matrices of textbook formulas reproduce R's least-squares fits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mlreg.formula.inputs import read_new_data
from mlreg.models.problem_builder import build_model_frame
from tests.formula.support import build_design, get_design
from tests.support import load_dataset, load_reference

EXPECTED = load_reference("formulas")
parametrize_r_cases = pytest.mark.parametrize(
    "case", EXPECTED["fits"], ids=lambda case: case["formula"]
)


def load_case_data(case):
    """Return the data, and the new rows that formulas.R derives from it."""
    data = load_dataset(case["data"])
    data = data.dropna() if case["data"] == "prestige" else data
    new = data.dropna().iloc[[1, 24, 49]].copy()
    for name in {"education", "income", "women", "Wind", "lwt"} & {*new}:
        new[name] = [0.6 * data[name].min(), new[name].iloc[1], 1.3 * data[name].max()]
    return data, new


@parametrize_r_cases
def test_least_squares_on_design_matches_r(case):
    data, new = load_case_data(case)
    model_frame = build_model_frame(case["formula"], data)
    x, (y,) = get_design(model_frame).to_numpy(), model_frame.response
    offset = 0 if model_frame.offsets[""] is None else model_frame.offsets[""]
    norms = np.linalg.norm(x, axis=0)
    coefficients = np.linalg.lstsq(x / norms, y - offset, rcond=None)[0] / norms
    fitted = x @ coefficients + offset

    assert x.shape == (case["nobs"], case["rank"])
    assert_allclose(((y - fitted) ** 2).sum(), case["rss"], rtol=1e-10)
    row_indices = np.linspace(1, len(x), 4).round().astype(int) - 1
    assert_allclose(fitted[row_indices], case["fitted"], rtol=1e-9)
    if case["same"]:
        assert_allclose(coefficients, case["coefficients"], rtol=1e-8, atol=1e-14)

    spec = model_frame.design_specs[""]
    rows = read_new_data(model_frame.design_specs, new)
    offset = spec.compute_offset(rows.variables, 3)
    predicted = spec.build_matrix(rows.variables, 3).dot(coefficients)
    assert_allclose(
        predicted + (0 if offset is None else offset), case["predicted"], 1e-8
    )


def test_cut_labels_match_r():
    data = {"y": np.arange(5.0), "x": [0, 1, 1234.6, 2000, 1e7]}
    model_frame = build_model_frame(
        "y ~ cut(x, c(-Inf, 0.12345, 1234.5, 1234.7, 1e6, Inf))", data
    )
    assert (
        list(model_frame.design_specs[""].components[0].levels)
        == EXPECTED["cut_labels"]
    )


def test_transforms_are_fitted_to_complete_rows_unlike_r():
    data = load_dataset("airquality")
    scaled = build_design("Ozone ~ 0 + scale(Wind)", data).iloc[:, 0]
    assert_allclose([scaled.mean(), scaled.std()], [0, 1], atol=1e-12)


def test_interaction_without_main_effect_is_full_rank_unlike_r():
    names = build_design(
        "prestige ~ income:women + income:type", load_dataset("prestige")
    ).columns
    assert [name for name in names if "type" in name] == [
        f"income:type[{level}]" for level in ("bc", "prof", "wc")
    ]
