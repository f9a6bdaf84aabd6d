"""The design matrix: its dense, categorical and constant parts, and their products.

Arrays are transposed: data rows lie along the last axis, so each column is contiguous.
A part's `columns` are its indices in the design. They are ascending and non-empty.
Arguments `coefs` and `vectors` may have a leading axis, which the result keeps.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
lazy from scipy import sparse

from mlreg._typing import Bools, Floats, Ints, RowIndexer, RowValues

#: A sum of up to 512 products of numbers with this many bits is exact in float64.
_HIGH_PART_BITS = 22


@dataclass(frozen=True, slots=True, eq=False)
class DenseColumns:
    """Numeric columns: `values` has shape (column count, row count)."""

    values: Floats
    columns: Ints
    _cache: dict[str, Floats] = field(default_factory=dict, init=False, repr=False)

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return self.values.shape[1]

    def dot(self, coefs: Floats) -> Floats:
        """Return Xb."""
        return coefs @ self.values

    def transpose_dot(self, vectors: Floats) -> Floats:
        """Return X′v."""
        return vectors @ self.values.T

    def compute_unweighted_gram(self) -> Floats:
        """Return X′X, cached if it is at most a tenth of the size of X."""
        if (gram := self._cache.get("gram")) is None:
            gram = _compute_dense_gram(np.ascontiguousarray(self.values))
            if 10 * gram.size <= self.values.size:
                self._cache["gram"] = gram
        return gram

    def count_nonzero(self) -> np.ndarray:
        """Return the number of nonzero rows in each column."""
        return np.count_nonzero(self.values, axis=1)

    def to_dense(self) -> Floats:
        """Return X′."""
        return self.values

    def take_rows(self, rows: RowIndexer) -> Self:
        """Return the part restricted to `rows`."""
        return type(self)(take_rows(self.values, rows), self.columns)

    def append_rows(self, *others: Self) -> Self:
        """Return the part followed by the rows of `others`."""
        values = concatenate_rows([part.values for part in (self, *others)])
        return type(self)(values, self.columns)

    def select_columns(self, mask: Bools, columns: Ints) -> Self:
        """Return the columns in `mask`, at the new indices `columns`."""
        return type(self)(self.values if mask.all() else self.values[mask], columns)


@dataclass(frozen=True, slots=True, eq=False)
class CategoricalColumns:
    """The columns of a factor, or of crossed factors, stored as one code per row."""

    #: The cell (combination of levels) of each row, from 0 to ``cell_count - 1``.
    codes: Ints
    #: The number of cells, including empty ones.
    cell_count: int
    #: The cell that each column indicates, or a contrast matrix with a row per cell.
    coding: np.ndarray
    columns: Ints
    #: A numeric column that multiplies every column, as in ``g:x``.
    values: Floats | None = None

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return len(self.codes)

    def to_cells(self, coefs: Floats) -> Floats:
        """Convert coefficients to the effect of each cell, along the last axis."""
        if self.coding.ndim == 2:
            return coefs @ self.coding.T
        effects = np.zeros((*coefs.shape[:-1], self.cell_count))
        effects[..., self.coding] = coefs
        return effects

    def to_columns(self, sums: np.ndarray) -> Floats:
        """Convert sums by cell to sums by column, along the last axis."""
        if self.coding.ndim == 2:
            return sums @ self.coding
        return sums.take(self.coding, axis=-1)

    def scale_rows(self, vectors: Floats) -> Floats:
        """Multiply `vectors` by `values`, unless that is None."""
        return vectors if self.values is None else vectors * self.values

    def dot(self, coefs: Floats) -> Floats:
        """Return Xb."""
        return self.scale_rows(self.to_cells(coefs).take(self.codes, axis=-1))

    def transpose_dot(self, vectors: Floats) -> Floats:
        """Return X′v."""
        scaled_vectors = np.atleast_2d(self.scale_rows(vectors))
        sums = np.array(
            [np.bincount(self.codes, v, self.cell_count) for v in scaled_vectors]
        )
        return self.to_columns(sums.reshape(*vectors.shape[:-1], self.cell_count))

    def count_nonzero(self) -> np.ndarray:
        """Return the number of rows in which each column's coding is nonzero."""
        counts = np.bincount(self.codes, minlength=self.cell_count)
        if self.coding.ndim == 2:
            return counts @ (self.coding != 0)
        return counts[self.coding]

    def to_dense(self) -> Floats:
        """Return X′."""
        if self.coding.ndim == 2:
            return self.scale_rows(self.coding.T.take(self.codes, axis=1))
        return self.scale_rows((self.coding[:, None] == self.codes).astype(float))

    def take_rows(self, rows: RowIndexer) -> Self:
        """Return the part restricted to `rows`."""
        values = None if self.values is None else self.values[rows]
        codes = self.codes[rows]
        return type(self)(codes, self.cell_count, self.coding, self.columns, values)

    def append_rows(self, *others: Self) -> Self:
        """Return the part followed by the rows of `others`."""
        codes = concatenate_rows([part.codes for part in (self, *others)])
        values = concatenate_rows([part.values for part in (self, *others)])
        return replace(self, codes=codes, values=values)

    def select_columns(self, mask: Bools, columns: Ints) -> Self:
        """Return the columns in `mask`, at the new indices `columns`."""
        return replace(self, coding=self.coding[..., mask], columns=columns)


@dataclass(frozen=True, slots=True, eq=False)
class ConstantColumn:
    """An implicit column of ones, whose linear predictor is a scalar."""

    row_count: int
    columns: Ints = field(default_factory=lambda: np.zeros(1, np.intp))

    def dot(self, coefs: Floats) -> RowValues:
        """Return Xb, in a shape that broadcasts over the rows."""
        return coefs[0] if coefs.ndim == 1 else coefs

    def transpose_dot(self, vectors: Floats) -> Floats:
        """Return X′v."""
        return vectors.sum(axis=-1, keepdims=True)

    def count_nonzero(self) -> np.ndarray:
        """Return the row count, as an array of length 1."""
        return np.array([self.row_count])

    def to_dense(self) -> Floats:
        """Return X′."""
        return np.ones((1, self.row_count))

    def take_rows(self, rows: RowIndexer) -> Self:
        """Return the part restricted to `rows`."""
        return type(self)(count_selected_rows(rows, self.row_count), self.columns)

    def append_rows(self, *others: Self) -> Self:
        """Return the part followed by the rows of `others`."""
        return type(self)(sum(part.row_count for part in (self, *others)), self.columns)

    def select_columns(self, mask: Bools, columns: Ints) -> Self:
        """Return the column at the new index in `columns`."""
        return type(self)(self.row_count, columns)


type DesignPart = DenseColumns | CategoricalColumns | ConstantColumn


@dataclass(frozen=True, slots=True, eq=False)
class DesignMatrix:
    """Rows of a design matrix X, stored as `parts`. A column in no part is zero."""

    parts: tuple[DesignPart, ...]
    row_count: int
    column_count: int

    @classmethod
    def from_constant(cls, row_count: int) -> Self:
        """Return the design of a parameter that is the same in every row."""
        return cls((ConstantColumn(row_count),), row_count, 1)

    @classmethod
    def from_columns(cls, values: Floats) -> Self:
        """Return the dense design whose transpose is `values`."""
        column_count, row_count = values.shape
        part = DenseColumns(values, np.arange(column_count))
        return cls((part,), row_count, column_count)

    @classmethod
    def from_blocks(cls, matrices: Sequence[DesignMatrix]) -> Self:
        """Concatenate the rows of `matrices`, which have the same structure."""
        matching_parts = zip(*(matrix.parts for matrix in matrices), strict=True)
        parts = tuple(first.append_rows(*others) for first, *others in matching_parts)
        row_count = sum(matrix.row_count for matrix in matrices)
        return cls(parts, row_count, matrices[0].column_count)

    @property
    def is_constant(self) -> bool:
        """Whether `dot` returns one scalar for all rows."""
        return len(self.parts) == 1 and isinstance(self.parts[0], ConstantColumn)

    def dot(self, coefs: Floats) -> RowValues:
        """Return Xb."""
        if self._is_dense:
            return self.parts[0].dot(coefs)
        if not self.parts:
            return np.zeros((*coefs.shape[:-1], self.row_count))
        products = (part.dot(coefs.take(part.columns, axis=-1)) for part in self.parts)
        return sum(products, next(products))

    def transpose_dot(self, vectors: RowValues) -> Floats:
        """Return X′v."""
        vectors = broadcast_rows(vectors, self.row_count)
        if self._is_dense:
            return self.parts[0].transpose_dot(vectors)
        result = np.zeros((*vectors.shape[:-1], self.column_count))
        for part in self.parts:
            result[..., part.columns] = part.transpose_dot(vectors)
        return result

    def compute_cross_product(
        self, other: DesignMatrix, weights: RowValues, use_float32: bool = False
    ) -> Floats:
        """Return X′WZ, where Z is `other`. `use_float32` permits single precision."""
        if self._is_dense and other._is_dense:
            return _multiply_parts(self.parts[0], other.parts[0], weights, use_float32)
        result = np.zeros((self.column_count, other.column_count))
        for i, a in enumerate(self.parts):
            for b in other.parts[i if other is self else 0 :]:
                product = _multiply_parts(a, b, weights, use_float32)
                if product.ndim == 1:
                    result[a.columns, a.columns] = product
                else:
                    result[_index_submatrix(a, b)] = product
                if other is self and a is not b:
                    result[_index_submatrix(b, a)] = product.T
        return result

    def compute_gram(self, weights: RowValues = 1.0) -> Floats:
        """Return X′WX."""
        return self.compute_cross_product(self, weights)

    def compute_bilinear_form(self, matrix: Floats, other: DesignMatrix) -> Floats:
        """Return x′Mz for each row x, with M = `matrix` and z the row of `other`."""
        result = np.zeros(self.row_count)
        for a in self.parts:
            for b in other.parts:
                result += _compute_bilinear_form(a, matrix[_index_submatrix(a, b)], b)
        return result

    def count_nonzero(self) -> Floats:
        """Return the number of nonzero rows in each column."""
        counts = np.zeros(self.column_count)
        for part in self.parts:
            counts[part.columns] = part.count_nonzero()
        return counts

    def to_dense(self) -> Floats:
        """Return X′ as a new array."""
        result = np.zeros((self.column_count, self.row_count))
        for part in self.parts:
            result[part.columns] = part.to_dense()
        return result

    def take_rows(self, rows: RowIndexer) -> Self:
        """Return the design of `rows`, as a view if `rows` is a slice."""
        parts = tuple(part.take_rows(rows) for part in self.parts)
        row_count = count_selected_rows(rows, self.row_count)
        return type(self)(parts, row_count, self.column_count)

    def select_columns(self, mask: Bools) -> Self:
        """Return the design of the columns in `mask`."""
        parts = self._select_parts(mask, np.cumsum(mask) - 1)
        return replace(self, parts=parts, column_count=int(mask.sum()))

    def replace_columns(self, columns: Ints, values: Floats) -> Self:
        """Return the design with column ``columns[i]`` replaced by ``values[i]``."""
        is_retained = np.ones(self.column_count, bool)
        is_retained[columns] = False
        kept_parts = self._select_parts(is_retained, np.arange(self.column_count))
        return replace(self, parts=(*kept_parts, DenseColumns(values, columns)))

    def prepend_constant(self) -> Self:
        """Return the design with a column of ones at index 0."""
        parts = [replace(part, columns=part.columns + 1) for part in self.parts]
        parts.insert(0, ConstantColumn(self.row_count))
        # `dot` adds the constant directly after the dense parts, to cancel their mean.
        parts.sort(key=lambda part: not isinstance(part, DenseColumns))
        return type(self)(tuple(parts), self.row_count, self.column_count + 1)

    def _select_parts(self, mask: Bools, new_indices: Ints) -> tuple[DesignPart, ...]:
        return tuple(
            part.select_columns(part_mask, new_indices[part.columns[part_mask]])
            for part in self.parts
            if (part_mask := mask[part.columns]).any()
        )

    @property
    def _is_dense(self) -> bool:
        """Whether one dense part contains every column."""
        part = self.parts[0] if len(self.parts) == 1 else None
        return isinstance(part, DenseColumns) and len(part.columns) == self.column_count


def take_rows(values: np.ndarray, rows: RowIndexer) -> np.ndarray:
    """Index the last axis of `values`, keeping that axis contiguous."""
    if isinstance(rows, slice):
        return values[..., rows]
    is_strided = values.ndim == 2 and not values.flags.c_contiguous
    if is_strided and 4 * len(rows) < values.shape[1]:
        return np.ascontiguousarray(values[:, rows])  # `take` would copy all `values`.
    return values.take(rows, axis=-1)


def broadcast_rows(values: RowValues, row_count: int) -> Floats:
    """Return `values` as an array, repeating a scalar `row_count` times."""
    return values if getattr(values, "ndim", 0) else np.full(row_count, values)


def concatenate_rows(arrays: Sequence[Any]) -> Any:
    """Concatenate `arrays` along the last axis, or return None if they are None."""
    return None if arrays[0] is None else np.concatenate(arrays, axis=-1)


def count_selected_rows(rows: RowIndexer, row_count: int) -> int:
    """Return the number of rows that `rows` selects from `row_count`."""
    return len(range(row_count)[rows] if isinstance(rows, slice) else rows)


def compute_accurate_dot(design: DesignMatrix, coefs: Floats) -> Floats:
    """Return Xb for each row b of `coefs`, with 6 digits more precision if dense.

    Error-free splitting gives X = X₁ + X₂ and b = b₁ + b₂, where X₁ and b₁ have
    `_HIGH_PART_BITS` bits. In Xb = X₁b₁ + (X₂b₁ + Xb₂) the first product is exact, so
    rounding affects only terms of relative size 2⁻²².
    """
    high_sum = np.zeros((len(coefs), design.row_count))
    low_sum = np.zeros_like(high_sum)
    for part in design.parts:
        if not isinstance(part, DenseColumns):
            high_sum += replace(design, parts=(part,)).dot(coefs)
            continue
        nonzero_indices = np.flatnonzero(coefs[:, part.columns].any(axis=0))
        b, x = coefs[:, part.columns[nonzero_indices]], part.values[nonzero_indices]
        scales = _compute_power_of_two_bounds(x)
        x_high, b_scaled = _extract_high_part(x, scales), b * scales.T
        b_high = _extract_high_part(b_scaled, _compute_power_of_two_bounds(b_scaled))
        b_high /= scales.T
        high_sum += b_high @ x_high
        low_sum += b_high @ (x - x_high) + (b - b_high) @ x
    return high_sum + low_sum


def _compute_power_of_two_bounds(vectors: Floats) -> Floats:
    """Return, for each vector, a power of two above all its absolute values."""
    maxima = np.abs(vectors).max(axis=1, keepdims=True, initial=0)
    return np.ldexp(1.0, np.frexp(maxima)[1])


def _extract_high_part(vectors: Floats, bounds: Floats) -> Floats:
    """Round `vectors` to multiples of ``bounds / 2**_HIGH_PART_BITS``."""
    shift = bounds * (1.5 * 2.0 ** (52 - _HIGH_PART_BITS))
    return (vectors + shift) - shift


def _multiply_parts(
    a: DesignPart, b: DesignPart, weights: RowValues, use_float32: bool = False
) -> Floats:
    """Return A′WB, or only its diagonal if `a` is `b` and has indicator columns."""
    if a is b and isinstance(a, DenseColumns):
        if not getattr(weights, "ndim", 0):
            return weights * a.compute_unweighted_gram()
        if weights.min(initial=0) >= 0:
            dtype = np.float32 if use_float32 else np.float64
            scaled_values = np.multiply(a.values, np.sqrt(weights), dtype=dtype)
            return _compute_dense_gram(scaled_values)
    weights = broadcast_rows(weights, a.row_count)
    if isinstance(a, ConstantColumn):
        return b.transpose_dot(weights)[None]
    if isinstance(a, DenseColumns) and isinstance(b, DenseColumns):
        return b.transpose_dot(a.values * weights)
    if not isinstance(b, CategoricalColumns):
        return _multiply_parts(b, a, weights).T
    if isinstance(a, CategoricalColumns):
        return _multiply_categorical_parts(a, b, weights)
    # One sparse product sums all the dense columns by cell, and releases the GIL.
    csc_arrays = b.scale_rows(weights), b.codes, np.arange(b.row_count + 1)
    indicator = sparse.csc_array(csc_arrays, shape=(b.cell_count, b.row_count))
    return b.to_columns((indicator @ a.values.T).T)


def _compute_dense_gram(x_transposed: Floats) -> Floats:
    # Identical operands select the BLAS routine syrk. Unlike `@`, `dot` releases the
    # GIL even when its result is small.
    return np.dot(x_transposed, x_transposed.T).astype(float, copy=False)


def _multiply_categorical_parts(
    a: CategoricalColumns, b: CategoricalColumns, weights: Floats
) -> Floats:
    """Return A′WB from the weighted cross-tabulation of the codes."""
    weights = a.scale_rows(b.scale_rows(weights))
    if a.codes is b.codes:
        sums = np.bincount(a.codes, weights, a.cell_count)
        if a is b and a.coding.ndim == 1:
            return a.to_columns(sums)
        crosstab: Floats = np.diag(sums)
    else:
        pair_codes = a.codes * b.cell_count + b.codes
        crosstab = np.bincount(pair_codes, weights, a.cell_count * b.cell_count)
        crosstab = crosstab.reshape(a.cell_count, b.cell_count)
    return a.to_columns(b.to_columns(crosstab).T).T


def _compute_bilinear_form(a: DesignPart, matrix: Floats, b: DesignPart) -> Floats:
    """Return a′Mb for each row."""
    if not isinstance(a, CategoricalColumns):
        return np.einsum("ij,ij->j", a.to_dense(), b.dot(matrix))
    if not isinstance(b, CategoricalColumns):
        return _compute_bilinear_form(b, matrix.T, a)
    cell_matrix = a.to_cells(b.to_cells(matrix).T).T
    return a.scale_rows(b.scale_rows(cell_matrix[a.codes, b.codes]))


def _index_submatrix(a: DesignPart, b: DesignPart) -> tuple[RowIndexer, RowIndexer]:
    """Return the index of A′B in X′Z, with slices for adjacent columns."""
    rows, columns = (
        slice(i[0], i[-1] + 1) if i[-1] - i[0] == len(i) - 1 else i
        for i in (a.columns, b.columns)
    )
    if isinstance(rows, slice) or isinstance(columns, slice):
        return rows, columns
    return rows[:, None], columns
