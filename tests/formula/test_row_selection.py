"""Row selection, alignment of auxiliary columns, and memory ownership."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal

from mlreg.compute import parallel
from mlreg.compute.design_matrix import CategoricalColumns, DenseColumns
from mlreg.errors import DataError, MLRegError
from mlreg.formula.model_frame import RowFilter
from mlreg.frames.adapter import FrameAdapter
from mlreg.frames.factor import Factor
from mlreg.models.problem_builder import build_array_frame, build_model_frame
from tests.formula.support import (
    build_design,
    build_new_design,
    create_data,
    get_design,
)

DATA = create_data()
TRANSFORM_FORMULA = (
    "y ~ scale(x) + poly(z, 3) + ns(x, 4) + bs(z, df=5) + center(z) + standardize(x) + "
    "cr(z, df=3, constraints='center') + I(x - median(x)) + I(z / sd(z)) + h"
)


def test_incomplete_rows_are_dropped_before_levels_and_transforms_are_fitted():
    data = DATA.assign(w=1.0, o=0.5, s=DATA.z, unused=np.nan)
    data.loc[data.h == "p", "y"] = np.nan
    first = data.index[data.h != "p"][:4]
    for row, name in zip(first, ["x", "w", "o", "s"], strict=True):
        data.loc[row, name] = np.nan
    auxiliary = {"var_weights": "w", "offset": data.o, "trials": None}
    formula = TRANSFORM_FORMULA + " + I(x > 0)"
    model_frame = build_model_frame(
        formula, data, auxiliary=auxiliary, ancillary={"sigma2": "~ s"}
    )
    complete = data.drop(columns="unused").dropna()
    assert_frame_equal(get_design(model_frame), build_design(formula, complete))
    assert model_frame.dropped_count == len(data) - len(complete)
    assert model_frame.auxiliary_names == {"var_weights": "w", "offset": None}
    assert_array_equal(model_frame.variables["s"], complete.s)


def test_removed_variable_drops_no_rows():
    assert len(build_model_frame("y ~ . - empty", DATA.assign(empty=np.nan))) == 60


def test_frequency_weights_equal_repeated_rows():
    counts = np.where(DATA.h == "p", 0, DATA.k)
    model_frame = build_model_frame(
        TRANSFORM_FORMULA, DATA, auxiliary={"freq_weights": counts}
    )
    repeated = build_design(TRANSFORM_FORMULA, DATA.loc[DATA.index.repeat(counts)])
    assert_frame_equal(
        get_design(model_frame), repeated[~repeated.index.duplicated()], atol=1e-11
    )
    assert model_frame.dropped_count == 0


def test_zero_trial_rows_are_excluded():
    data = {"s": [1, 0, 2, None], "f": [0, 0, 1, 1], "g": list("abcd")}
    model_frame = build_model_frame("cbind(s, f) ~ g", data)
    assert_array_equal(model_frame.response, [[1, 2], [0, 1]])
    assert list(get_design(model_frame)) == ["Intercept", "g[T.c]"]
    assert (list(model_frame.row_indices), model_frame.dropped_count) == ([0, 2], 1)


def test_subset_accepts_query_and_masks():
    minimum = 2  # noqa: F841
    expected = build_design("y ~ scale(x) + h", DATA[DATA.z > 2])
    mask = DATA.z > 2
    nullable_mask = mask.astype("boolean").where(mask)
    for subset in "z > @minimum", mask, mask[::-1], list(mask), nullable_mask:
        model_frame = build_model_frame("y ~ scale(x) + h", DATA, subset=subset)
        assert_frame_equal(get_design(model_frame), expected)
    assert_frame_equal(
        build_design("y ~ scale(x) + h", DATA.to_dict("list"), subset="z > 2"), expected
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"missing": "raise"}, "'x' is missing in row 3"),
        ({"missing": "none"}, "missing must be one of"),
        ({"fixed_rows": np.array([2, 3])}, "'x' is missing in row 3"),
        ({"subset": "z > 99"}, "no rows"),
        ({"subset": DATA.index == 3}, "no rows.*'x' has the most"),
        ({"subset": "zz > 1"}, "zz"),
        ({"subset": np.arange(60)}, "True or False"),
        ({"subset": [True, False]}, "each of the 60 rows"),
        ({"auxiliary": {"offset": "g"}}, r"offset \('g'\) must hold numbers"),
        ({"auxiliary": {"offset": "zz"}}, "no column 'zz'"),
        ({"auxiliary": {"offset": np.full(60, np.inf)}}, "offset is infinite"),
        ({"auxiliary": {"offset": DATA.z[1:]}}, "offset can't be aligned.*row 0"),
        ({"ancillary": {"s": "y ~ z"}}, "no response"),
    ],
)
def test_invalid_row_selection_is_rejected(options, message):
    with pytest.raises(MLRegError, match=message):
        build_model_frame(
            "y ~ x", DATA.assign(x=DATA.x.where(DATA.index != 3)), **options
        )


def test_fixed_rows_select_given_indices():
    first = build_model_frame("y ~ x", DATA, subset="z > 2")
    second = build_model_frame("y ~ g", first.table, fixed_rows=first.row_indices)
    assert_frame_equal(get_design(second), build_design("y ~ g", DATA[DATA.z > 2]))


@pytest.mark.parametrize(
    "index",
    [
        np.arange(60) % 7,
        np.arange(60)[::-1],
        pd.MultiIndex.from_frame(DATA[["g", "k"]]),
    ],
)
def test_rows_are_tracked_by_position(index):
    data = DATA.assign(x=DATA.x.where(DATA.z > 2)).set_axis(index)
    model_frame = build_model_frame("y ~ x", data, auxiliary={"offset": data.z})
    assert model_frame.index.equals(data.index[data.z > 2])
    assert_array_equal(model_frame.auxiliary["offset"], data.z[data.z > 2])


def test_series_is_aligned_by_index_unless_labels_repeat():
    shuffled = DATA.z.sample(frac=1, random_state=0)
    assert_array_equal(
        build_model_frame("y ~ x", DATA, auxiliary={"offset": shuffled}).auxiliary[
            "offset"
        ],
        DATA.z,
    )
    with pytest.raises(DataError, match="labels are repeated"):
        build_model_frame(
            "y ~ x", DATA.set_axis(np.arange(60) % 30), auxiliary={"offset": DATA.z}
        )


def test_ids_of_any_dtype_are_factorized_on_selected_rows():
    ids = {
        "long": 2**62 + np.array([0, 1, 0, 5]),
        "day": pd.to_datetime(["2020-01-01", "2021-01-01", "2020-01-01", None]),
        "text": ["a", "b", "a", None],
        "category": pd.Categorical(["a", "b", "a", "c"]),
    }
    frame, row_indices = FrameAdapter(pd.DataFrame(ids)), np.arange(3)
    for value in *ids, pd.Series([9, 7, 8, 7], [3, 2, 1, 0]), [0.5, 2, 0.5]:
        factor = frame.read_column(value, "groups", row_indices, as_factor=True)
        assert (list(factor.codes), len(factor.levels)) == ([0, 1, 0], 2)
    with pytest.raises(DataError, match=r"groups \('text'\) is missing in row 3"):
        frame.read_column("text", "groups")


def iterate_arrays(model_frame):
    yield from model_frame.response
    yield from model_frame.variables.values()
    yield from model_frame.auxiliary.values()
    yield model_frame.offsets[""]
    for part in model_frame.designs[""].parts:
        yield from (getattr(part, name, None) for name in ("values", "codes"))


def test_arrays_are_read_only_copies():
    data = {name: column.to_numpy(copy=True) for name, column in DATA.items()}
    model_frame = build_model_frame(
        "y ~ x + h:z + b + offset(z)", data, auxiliary={"offset": data["x"]}
    )
    arrays = [
        a.codes if isinstance(a, Factor) else a for a in iterate_arrays(model_frame)
    ]
    for array in (a for a in arrays if a is not None):
        assert not array.flags.writeable
        assert not any(
            np.shares_memory(array, source_array) for source_array in data.values()
        )
    assert all(source_array.flags.writeable for source_array in data.values())


def test_wide_factors_are_stored_as_codes_with_shared_memory():
    model_frame = build_model_frame("y ~ x * h + g", DATA)
    dense, main, slopes = model_frame.designs[""].parts
    assert (type(dense), type(main), type(slopes)) == (
        DenseColumns,
        CategoricalColumns,
        CategoricalColumns,
    )
    assert main.codes is slopes.codes
    assert np.shares_memory(slopes.values, dense.values)
    assert np.shares_memory(model_frame.variables["x"], dense.values)


@pytest.mark.parametrize("order", ["C", "F"])
def test_design_is_invariant_to_tile_size(monkeypatch, order):
    values = np.array(np.random.default_rng(0).normal(size=(5000, 3)), order=order)
    values[4321, 1] = np.nan
    data = dict(zip("yxz", values.T, strict=True)) | {"g": np.resize(list("abc"), 5000)}
    expected = build_design("y ~ x * g + poly(z, 2)", data)
    monkeypatch.setattr(parallel, "TILE_VALUES", 700)
    assert_frame_equal(build_design("y ~ x * g + poly(z, 2)", data), expected)


def test_columns_are_copied_once():
    data = pd.DataFrame(np.ones((100_000, 21))).add_prefix("x")
    data.iloc[5, 3] = np.nan
    tracemalloc.start()
    build_model_frame("x0 ~ .", data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.35 * data.to_numpy().nbytes


def test_array_design_has_frame_column_names_and_no_intercept():
    x = DATA[["x", "z", "b"]]
    named, unnamed = (
        build_array_frame(DATA.y, x, RowFilter()),
        build_array_frame(list(DATA.y), x.to_numpy(), RowFilter()),
    )
    assert_frame_equal(get_design(named), x.astype(float))
    assert_array_equal(get_design(unnamed), get_design(named))
    assert list(get_design(unnamed)) == list(unnamed.variables) == ["x1", "x2", "x3"]
    assert list(get_design(build_array_frame(DATA.y, DATA.z, RowFilter()))) == ["z"]
    assert list(get_design(build_array_frame(DATA.b, None, RowFilter()))) == [
        "Intercept"
    ]
    assert_array_equal(
        build_new_design(named.design_specs[""], x.iloc[:, ::-1]), get_design(named)
    )
    assert_array_equal(build_new_design(named.design_specs[""], [1, 2, 0]), [[1, 2, 0]])


def test_arrays_are_aligned_and_masked():
    y = DATA.y.where(DATA.index != 0).rename("x")[::-1]
    model_frame = build_array_frame(y, DATA[["x"]], RowFilter({"offset": DATA.z[::-1]}))
    assert_allclose(
        [*model_frame.response, model_frame.auxiliary["offset"]], DATA[["y", "z"]][1:].T
    )
    assert (model_frame.response_name, model_frame.dropped_count) == ("x", 1)
    assert len(build_array_frame(DATA[["k", "z"]], DATA.x, RowFilter()).response) == 2


@pytest.mark.parametrize(
    ("endog", "exog", "message"),
    [
        (DATA.y, DATA[["x", "g"]], "'g'.*formula"),
        (DATA.y[:5], DATA[["x"]], "5 rows"),
        (DATA.y.set_axis(DATA.index + 1), DATA[["x"]], "aligned"),
        (DATA[["x", "y", "z"]], None, "3 columns"),
        (DATA.y, DATA[["x", "x"]], "Several columns"),
        ("y ~ x", DATA[["x"]], "from_formula"),
    ],
)
def test_invalid_arrays_are_rejected(endog, exog, message):
    with pytest.raises(DataError, match=message):
        build_array_frame(endog, exog, RowFilter())
