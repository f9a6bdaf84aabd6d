"""A column that is read after the model is built has its original value, or raises."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from mlreg import DataError, LinearML
from mlreg.frames import adapter, snapshot
from mlreg.frames.columns import copy_frame_arrays, get_column_array


@pytest.fixture(autouse=True)
def disable_copies(monkeypatch):
    """Treat the small tables of these tests as large ones are treated."""
    monkeypatch.setattr(adapter, "MAX_COPIED_VALUES", 0)


def create_arrays(row_count=60):
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(size=row_count) for name in "yxz"}
    return arrays | {"g": np.arange(row_count) % 6}


def create_structured(arrays):
    table = np.rec.fromarrays(list(arrays.values()), names=list(arrays))
    arrays.update({name: table[name] for name in arrays})
    return table


def create_matrix_frame(arrays):
    matrix = np.column_stack(list(arrays.values()))
    arrays.update(zip(arrays, matrix.T, strict=True))
    return pd.DataFrame(matrix, columns=list(arrays), copy=False)


def convert_values(convert):
    def create_table(arrays):
        arrays.update({name: convert(array) for name, array in arrays.items()})
        return arrays

    return create_table


#: Each returns a table that shares the memory of the values of its argument.
CONSTRUCTORS = {
    "arrays": dict,
    "lists": convert_values(list),
    "objects": convert_values(lambda array: array.astype(object)),
    "nullable": convert_values(pd.array),
    "series": lambda arrays: {k: pd.Series(v, copy=False) for k, v in arrays.items()},
    "structured": create_structured,
    "pandas": lambda arrays: pd.DataFrame(arrays, copy=False),
    "pandas matrix": create_matrix_frame,
    "pandas slice": lambda arrays: pd.DataFrame(arrays, copy=False).iloc[:],
    "pandas from arrow": lambda arrays: pa.table(arrays).to_pandas(split_blocks=True),
    "pandas arrow": lambda a: pa.table(a).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "arrow": pa.table,
}


def fit_model(data):
    return LinearML.from_formula("y ~ x", data).fit()


def add_term(result):
    return result.update(". ~ . + z").params


def compute_cluster_errors(result):
    return result.model.fit(cov_type="cluster", cov_kwds={"groups": "g"}).bse


@pytest.mark.parametrize("read", [add_term, compute_cluster_errors])
@pytest.mark.parametrize("kind", CONSTRUCTORS)
@pytest.mark.filterwarnings("ignore:With only . clusters")
def test_shuffle_after_build_never_changes_result(kind, read):
    expected = read(fit_model(pd.DataFrame(create_arrays())))
    arrays = create_arrays()
    result = fit_model(CONSTRUCTORS[kind](arrays))
    assert_allclose(read(result), expected)
    assert_allclose(read(pickle.loads(pickle.dumps(result))), expected)
    order = np.random.default_rng(1).permutation(60)
    for name in "zg":
        arrays[name][:] = np.array(arrays[name])[order]
    if kind in ("lists", "objects"):
        assert_allclose(read(result), expected)
    else:
        with pytest.raises(DataError, match="has been edited"):
            read(result)


@pytest.mark.parametrize("rows", [[0], [5, 6], [39_999], slice(None)])
def test_sign_change_in_long_column_is_detected(rows):
    arrays = create_arrays(40_000)
    result = fit_model(arrays)
    arrays["z"][rows] *= -1
    with pytest.raises(DataError, match="'z' has been edited"):
        add_term(result)


def test_pandas_edits_leave_original_values():
    frame = pd.DataFrame(create_arrays())
    result = fit_model(frame)
    expected = add_term(result)
    frame.loc[:30, "z"] = 0.0
    assert_allclose(add_term(result), expected)


def test_write_to_categorical_values_is_detected():
    frame = pd.DataFrame(create_arrays()).astype({"g": "category"})
    result = fit_model(frame)
    frame["g"].values[:9] = 0
    with pytest.raises(DataError, match="'g' has been edited"):
        compute_cluster_errors(result)


def test_memory_that_pandas_owns_needs_no_checksum():
    frame = pd.DataFrame(create_arrays())
    views = [frame["x"], frame.iloc[:9], frame.assign(w=1.0), fit_model(frame)]
    for table in frame, *views[1:3]:
        assert not snapshot.find_shared_columns(table)


@pytest.mark.filterwarnings("ignore:With only . clusters")
def test_wide_table_rejects_untracked_column(monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_COLUMNS", 1)
    monkeypatch.setattr(snapshot, "MAX_VALUES", 0)
    result, expected = map(fit_model, (create_arrays(), pd.DataFrame(create_arrays())))
    assert_allclose(compute_cluster_errors(result), compute_cluster_errors(expected))
    assert len(result.update(". ~ . + I(x^2)").params) == 3
    with pytest.raises(DataError, match="'z' may have been edited"):
        add_term(result)


@pytest.mark.parametrize("kind", ["arrays", "pandas", "structured"])
def test_small_table_keeps_original_values(kind, monkeypatch):
    monkeypatch.undo()
    arrays = create_arrays()
    result = fit_model(CONSTRUCTORS[kind](arrays))
    expected = add_term(result)
    arrays["z"][:30] = 0
    assert_allclose(add_term(result), expected)


@pytest.mark.parametrize("kind", ["arrays", "pandas", "polars", "arrow"])
def test_edited_regressor_is_detected_after_it_leaves_the_model(kind):
    arrays = create_arrays()
    data = CONSTRUCTORS[kind](arrays)
    result = LinearML.from_formula("y ~ x + z", data, subset="g > 0").fit()
    smaller = result.update(". ~ x")
    assert_allclose(add_term(smaller), result.params)
    arrays["z"][1] += 1
    with pytest.raises(DataError, match="'z' has been edited"):
        add_term(smaller)


@pytest.mark.parametrize(
    "dtype",
    [float, object, "Int64", "category", "M8[s]", "M8[s, UTC]", "Sparse[int]"],
)
def test_private_pandas_accessors_match_public_ones(dtype):
    frame = pd.DataFrame(np.arange(12).reshape(4, 3)).astype({0: dtype, 2: dtype})
    copies, arrow_columns = copy_frame_arrays(frame.assign(w=pd.array(list("abcd"))))
    assert (sorted(copies), arrow_columns) == ([0, 1, 2], {})
    for position, copied in copies.items():
        expected = frame[position].tolist()
        assert list(get_column_array(frame, position)) == list(copied) == expected
