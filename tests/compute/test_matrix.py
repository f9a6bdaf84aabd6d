"""A DesignMatrix gives the same results as the equivalent dense array."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mlreg.compute.design_matrix import (
    CategoricalColumns,
    DenseColumns,
    DesignMatrix,
    compute_accurate_dot,
)

ROW_COUNT = 60
rng = np.random.default_rng(1)
g, h = rng.integers(0, 4, ROW_COUNT), rng.integers(0, 3, ROW_COUNT)
x, z = rng.normal(size=(2, ROW_COUNT))
contrast = np.array([[1.0, 0], [0, 1], [-1, -1]])

MATRIX = DesignMatrix(
    (
        DenseColumns(np.array([np.ones(ROW_COUNT), x]), np.array([0, 4])),
        CategoricalColumns(g, 4, np.array([1, 2, 3]), np.array([1, 2, 3])),
        CategoricalColumns(g, 4, np.array([0, 2]), np.array([5, 7]), z),
        CategoricalColumns(h, 3, contrast, np.array([6, 8]), x),
    ),
    ROW_COUNT,
    10,
)
X = np.column_stack(
    [
        *(np.ones(ROW_COUNT), g == 1, g == 2, g == 3, x),
        *((g == 0) * z, contrast[h, 0] * x, (g == 2) * z, contrast[h, 1] * x),
        np.zeros(ROW_COUNT),
    ]
)
parametrize_designs = pytest.mark.parametrize(
    ("matrix", "dense"),
    [(MATRIX, X), (DesignMatrix.from_constant(ROW_COUNT), np.ones((ROW_COUNT, 1)))],
)


@parametrize_designs
def test_vector_products_match_dense(matrix, dense):
    coefs, vectors = (
        rng.normal(size=(2, matrix.column_count)),
        rng.normal(size=(2, ROW_COUNT)),
    )
    assert_array_equal(matrix.to_dense().T, dense)
    assert_allclose(matrix.dot(coefs) + np.zeros(ROW_COUNT), coefs @ dense.T)
    assert_allclose(matrix.dot(coefs[0]), dense @ coefs[0])
    assert_allclose(matrix.transpose_dot(vectors), vectors @ dense)
    assert_allclose(matrix.transpose_dot(2.0), 2 * dense.sum(axis=0))
    assert_array_equal(matrix.count_nonzero(), (dense != 0).sum(axis=0))


@parametrize_designs
@pytest.mark.parametrize("weights", [np.exp(x), z], ids=["positive", "signed"])
def test_matrix_products_match_dense(matrix, dense, weights):
    form_matrix = rng.normal(size=(matrix.column_count, 10))
    assert_allclose(matrix.compute_gram(weights), dense.T * weights @ dense, atol=1e-13)
    assert_allclose(
        matrix.compute_cross_product(MATRIX, weights), dense.T * weights @ X, atol=1e-13
    )
    assert_allclose(
        MATRIX.compute_cross_product(matrix, weights), X.T * weights @ dense, atol=1e-13
    )
    assert_allclose(
        matrix.compute_bilinear_form(form_matrix, MATRIX),
        (dense @ form_matrix * X).sum(axis=1),
    )


def test_take_rows_composes_with_slice():
    rows = np.array([2, 9, 4])
    assert_array_equal(
        MATRIX.take_rows(slice(10, 50)).take_rows(rows).to_dense().T, X[10 + rows]
    )


def test_row_and_column_operations_match_dense():
    rows, mask = np.array([5, 3, 3]), np.arange(10) % 3 > 0
    concatenated = DesignMatrix.from_blocks(
        [MATRIX.take_rows(rows), MATRIX.take_rows(slice(2))]
    )
    assert_array_equal(concatenated.to_dense().T, X[[5, 3, 3, 0, 1]])
    assert_array_equal(MATRIX.select_columns(mask).to_dense().T, X[:, mask])
    expected = X.copy()
    expected[:, [2, 4]] = np.column_stack([x, z])
    replaced = MATRIX.replace_columns(np.array([2, 4]), np.array([x, z]))
    assert_allclose(replaced.compute_gram(), expected.T @ expected, atol=1e-13)


def test_accurate_dot_avoids_cancellation_error():
    year = 2020 + np.linspace(-3, 3, 7) / 1.1
    powers = year ** np.arange(4)[:, None]
    coefs = np.poly([2020.1] * 3)[::-1]
    expected = [
        float(sum(Fraction(c) * Fraction(v) for c, v in zip(coefs, row, strict=True)))
        for row in powers.T
    ]
    actual = compute_accurate_dot(DesignMatrix.from_columns(powers), coefs[None])[0]
    assert np.abs(coefs @ powers - expected).max() > 1e-7
    assert np.abs(actual - expected).max() < 1e-11
