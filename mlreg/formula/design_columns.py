"""The columns of a design matrix: their contrast coding, names, order and values."""

import functools
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import patsy
import patsy.builtins

from mlreg._typing import Floats, Ints
from mlreg.compute.design_matrix import (
    CategoricalColumns,
    DenseColumns,
    DesignMatrix,
    DesignPart,
)
from mlreg.compute.parallel import process_tiles
from mlreg.errors import DataError, FormulaError, format_values
from mlreg.formula.expression import Expression
from mlreg.formula.functions import Levels, RContrast
from mlreg.frames.factor import find_level_indices, format_level

#: The factor columns of a term with more columns than this are stored as codes.
MAX_DENSE_WIDTH = 6

#: A product of components: the index of each, and whether its coding is full rank.
type Subterm = tuple[tuple[int, bool], ...]
#: The `text`, `component_indices` and `subterms` of a `Term`, its independent fields.
type TermArguments = tuple[str, tuple[int, ...], tuple[Subterm, ...]]
#: Numeric columns: a component index, and a column index if the component is a matrix.
type _NumericColumns = tuple[tuple[int, int | None], ...]
#: Crossed factors: the component index and the level count of each.
type _CrossedFactors = tuple[tuple[int, int], ...]
#: The floats of each numeric component and the codes of each factor, by index.
type _ComponentValues = Mapping[int, np.ndarray]


@dataclass(frozen=True, slots=True, eq=False)
class Coding:
    """The design columns of one factor."""

    #: The index of the level that each column indicates (1-D), or a contrast matrix
    #: with one row per level (2-D).
    table: np.ndarray
    #: The suffix of each column's name, such as ``"[T.b]"``.
    suffixes: tuple[str, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Component:
    """A fitted expression that is an operand of one or more terms."""

    expression: Expression
    #: Its column count, or its level count if it is a factor.
    width: int = 1
    #: None unless it is a factor.
    levels: Levels | None = None
    #: The full-rank (True) and reduced-rank (False) codings that the terms use.
    codings: Mapping[bool, Coding] = field(default_factory=dict)

    @property
    def is_untransformed(self) -> bool:
        """Whether it is a numeric data column with no function applied."""
        return self.levels is None and self.expression.compiled.code is None

    def get_column_names(self, is_full_rank: bool) -> list[str]:
        """Return the names of its design columns."""
        name = self.expression.name
        if self.levels is not None:
            return [name + suffix for suffix in self.codings[is_full_rank].suffixes]
        return [f"{name}[{i}]" for i in range(self.width)] if self.width > 1 else [name]


class ColumnProduct(NamedTuple):
    """The design columns that code `factors`, each multiplied by `numeric_columns`."""

    column_indices: tuple[int, ...]
    numeric_columns: _NumericColumns
    factors: _CrossedFactors
    #: The `Coding.table` of the crossed factors.
    coding_table: np.ndarray
    is_dense: bool = True


@dataclass(frozen=True, slots=True)
class Term:
    """One term of a formula: a main effect, an interaction or the intercept."""

    #: The term in formula syntax.
    text: str
    #: The components that it crosses, as indices in `DesignSpec.components`.
    component_indices: tuple[int, ...]
    #: The products of coded components that span it.
    subterms: tuple[Subterm, ...]
    #: Its label in tables.
    name: str
    #: Its columns in the design matrix.
    columns: slice
    column_names: tuple[str, ...]
    #: The names of its components. A term is marginal to any term with a superset.
    expression_names: frozenset[str]
    #: The data columns that it reads.
    variables: frozenset[str]
    #: The input of `build_design_matrix` for its columns.
    products: tuple[ColumnProduct, ...] = field(compare=False, repr=False)

    @classmethod
    def from_subterms(
        cls, arguments: TermArguments, components: Sequence[Component], start: int
    ) -> Self:
        """Create the term whose first column has the index `start`."""
        _, component_indices, subterms = arguments
        column_names: list[str] = []
        products = []
        for subterm in subterms:
            names = [components[i].get_column_names(is_full) for i, is_full in subterm]
            widths, first_column = list(map(len, names)), start + len(column_names)
            products += _create_products(components, subterm, widths, first_column)
            # As in patsy and R, the first component varies fastest.
            column_names += [
                ":".join(parts[::-1]) if parts else "Intercept"
                for parts in itertools.product(*names[::-1])
            ]
        if len(column_names) > MAX_DENSE_WIDTH:
            products = [p._replace(is_dense=not p.factors) for p in products]
        expressions = [components[i].expression for i in component_indices]
        expression_names = [expression.name for expression in expressions]
        return cls(
            *arguments,
            ":".join(expression_names) if expressions else "Intercept",
            slice(start, start + len(column_names)),
            tuple(column_names),
            frozenset(expression_names),
            frozenset(name for e in expressions for name in e.compiled.variables),
            tuple(products),
        )


def create_coding(
    name: str, levels: Levels, contrast: object, is_full_rank: bool
) -> Coding:
    """Code a factor with one column per level, minus one unless `is_full_rank`."""
    if len(levels) < 2 and not is_full_rank:
        raise DataError(
            f"{name!r} has only the level {format_values(levels)} in the rows used, so "
            "it has no effect to estimate. Remove it from the formula."
        )
    try:
        contrast = contrast() if callable(contrast) else contrast
        if isinstance(contrast, RContrast):
            return _create_r_coding(contrast, levels, is_full_rank)
        if contrast is None or type(contrast) is patsy.Treatment:
            reference = getattr(contrast, "reference", None)
            return _create_treatment_coding(levels, reference, is_full_rank)
        matrix = _create_contrast_matrix(contrast, levels, is_full_rank)
        table = np.array(matrix.matrix, float)
        if table.ndim != 2 or len(table) != len(levels) or not np.isfinite(table).all():
            raise ValueError(f"the matrix must have {len(levels)} rows of numbers")
    except Exception as error:
        raise FormulaError(f"The contrast of {name} is invalid: {error}.") from error
    return Coding(table, tuple(matrix.column_suffixes))


def _create_r_coding(contrast: RContrast, levels: Levels, is_full_rank: bool) -> Coding:
    if contrast.n is not None and contrast.n != len(levels):
        raise ValueError(f"it is for {contrast.n} levels, and there are {len(levels)}")
    if is_full_rank:
        return _create_treatment_coding(levels, None, is_full_rank)
    if isinstance(contrast.coding, int):
        if not 0 <= contrast.coding < len(levels):
            raise ValueError(
                f"base must be from 1 to {len(levels)}, not {contrast.coding + 1}"
            )
        return _create_treatment_coding(levels, levels[contrast.coding], is_full_rank)
    matrix = contrast.coding.code_without_intercept(list(levels))
    return Coding(matrix.matrix, tuple(matrix.column_suffixes))


def _create_treatment_coding(
    levels: Levels, reference: Hashable, is_full_rank: bool
) -> Coding:
    """Code by indicators, without the identity matrix that patsy would allocate.

    `reference` is a level or, if no level matches, a level index.
    """
    indices = list(range(len(levels)))
    base_index = 0 if reference is None else find_level_indices([reference], levels)[0]
    if base_index < 0:
        if not (isinstance(reference, int) and -len(levels) <= reference < len(levels)):
            level_text = format_values(levels)
            raise ValueError(f"{reference!r} is not among the levels {level_text}")
        base_index = reference
    if not is_full_rank:
        del indices[base_index]
    prefix = "" if is_full_rank else "T."
    suffixes = tuple(f"[{prefix}{format_level(levels[i])}]" for i in indices)
    return Coding(np.array(indices), suffixes)


def _create_contrast_matrix(
    contrast: Any, levels: Levels, is_full_rank: bool
) -> patsy.ContrastMatrix:
    if isinstance(contrast, patsy.ContrastMatrix):
        return contrast
    if hasattr(contrast, "code_with_intercept"):
        if is_full_rank:
            return contrast.code_with_intercept(list(levels))
        return contrast.code_without_intercept(list(levels))
    table = np.asarray(contrast, float).reshape(len(contrast), -1)
    if is_full_rank and table.shape[1] < len(levels):
        raise ValueError(
            "the term requires a column for each level, so R would ignore the matrix "
            "and patsy would not; add the intercept or main effect, remove the matrix, "
            "or wrap it in ContrastMatrix to keep its columns"
        )
    return patsy.ContrastMatrix(table, [f"[custom{i}]" for i in range(table.shape[1])])


@functools.lru_cache(maxsize=128)
def select_subterms(
    terms: tuple[tuple[int, ...], ...], is_factor: tuple[bool, ...]
) -> tuple[tuple[Subterm, ...], ...]:
    """Return the subterms that span each term without redundancy, by patsy's rule."""
    if not any(is_factor):
        return tuple((tuple((i, False) for i in term),) for term in terms)
    stubs = list(itertools.starmap(_StubFactor, enumerate(is_factor)))
    patsy_terms = [patsy.Term([stubs[i] for i in term]) for term in terms]
    (design_info,) = patsy.design_matrix_builders(
        [patsy_terms], lambda: iter([{}]), patsy.EvalEnvironment([])
    )

    def is_full_rank(subterm: patsy.SubtermInfo, stub: _StubFactor) -> bool:
        matrix = subterm.contrast_matrices.get(stub)
        return matrix is not None and matrix.column_suffixes == ["full"]

    return tuple(
        tuple(
            tuple((stub.index, is_full_rank(subterm, stub)) for stub in subterm.factors)
            for subterm in design_info.term_codings[term]
        )
        for term in patsy_terms
    )


@dataclass(eq=False)
class _StubFactor:
    """A one-row factor and contrast whose column suffix is the rank that patsy chose.

    The method names are those of patsy's factor and contrast protocols.
    """

    index: int
    is_factor: bool
    origin = None

    def name(self) -> str:
        return f"f{self.index}_"

    def memorize_passes_needed(self, state: object, environment: object) -> int:
        return 0

    def eval(self, state: object, data: object) -> object:
        return patsy.builtins.C([0], self, [0]) if self.is_factor else np.zeros(1)

    def code_with_intercept(self, levels: object) -> patsy.ContrastMatrix:
        return patsy.ContrastMatrix(np.ones((1, 1)), ["full"])

    def code_without_intercept(self, levels: object) -> patsy.ContrastMatrix:
        return patsy.ContrastMatrix(np.ones((1, 1)), ["reduced"])


def _create_products(
    components: Sequence[Component], subterm: Subterm, widths: list[int], start: int
) -> list[ColumnProduct]:
    """Return one product for each combination of the numeric columns of `subterm`."""
    combinations: list[tuple[int, _NumericColumns]] = [(start, ())]
    factors: list[tuple[int, int]] = []
    offsets, stride = [0], 1
    table, cell_count = np.zeros(1, np.intp), 1
    for (i, is_full_rank), width in zip(subterm, widths, strict=True):
        if (levels := components[i].levels) is None:
            combinations = [
                (first_index + j * stride, (*numeric, (i, j if width > 1 else None)))
                for j in range(width)
                for first_index, numeric in combinations
            ]
        else:
            offsets = [k + j * stride for j in range(width) for k in offsets]
            inner_table, table = table, components[i].codings[is_full_rank].table
            if factors:
                table = _cross_codings(inner_table, cell_count, table, len(levels))
            factors.append((i, len(levels)))
            cell_count *= len(levels)
        stride *= width
    return [
        ColumnProduct(
            tuple([first_index + k for k in offsets]), numeric, tuple(factors), table
        )
        for first_index, numeric in combinations
    ]


def _cross_codings(
    inner: np.ndarray, inner_level_count: int, outer: np.ndarray, outer_level_count: int
) -> np.ndarray:
    """Return the Kronecker product of two coding tables with the given level counts."""
    if inner.ndim == outer.ndim == 1:
        return (outer[:, None] * inner_level_count + inner).ravel()
    inner, outer = (
        table if table.ndim == 2 else 1.0 * (np.arange(count)[:, None] == table)
        for table, count in ((inner, inner_level_count), (outer, outer_level_count))
    )
    return np.kron(outer, inner)


def build_design_matrix(
    terms: Sequence[Term], values: _ComponentValues, row_count: int, column_count: int
) -> DesignMatrix:
    """Build the columns of `terms`. The other columns are zero."""
    products = [product for term in terms for product in term.products]
    crossed_factors = {product.factors for product in products if product.factors}
    cell_codes = {key: _compute_cell_codes(key, values) for key in crossed_factors}
    parts: list[DesignPart] = []
    if dense_products := [product for product in products if product.is_dense]:
        dense_part = _build_dense_columns(dense_products, values, cell_codes, row_count)
        parts.append(dense_part)
    # Categorical parts share their multipliers with each other and with `dense_part`.
    multipliers: dict[_NumericColumns, Floats | None] = {(): None}
    for product in products if len(dense_products) < len(products) else ():
        numeric_columns = product.numeric_columns
        if not product.is_dense:
            if numeric_columns not in multipliers:
                multiplier = _multiply_columns(numeric_columns, values, slice(None))
                multipliers[numeric_columns] = np.ascontiguousarray(multiplier, float)
            codes = cell_codes[product.factors]
            parts.append(
                _build_factor_part(product, codes, multipliers[numeric_columns])
            )
        elif numeric_columns and not product.factors:
            index = np.searchsorted(dense_part.columns, product.column_indices[0])
            multipliers[numeric_columns] = dense_part.values[index]
    return DesignMatrix(tuple(parts), row_count, column_count)


def _build_dense_columns(
    products: Sequence[ColumnProduct],
    values: _ComponentValues,
    cell_codes: Mapping[_CrossedFactors, Ints],
    row_count: int,
) -> DenseColumns:
    column_indices = sorted([j for product in products for j in product.column_indices])
    storage_index = {column: index for index, column in enumerate(column_indices)}
    transposed_matrix = np.empty((len(column_indices), row_count))

    def fill_tile(product: ColumnProduct, rows: slice) -> None:
        multiplier = _multiply_columns(product.numeric_columns, values, rows)
        if product.factors:
            codes = cell_codes[product.factors][rows]
            dummies = _build_factor_part(product, codes, multiplier).to_dense()
            for column, dummy in zip(product.column_indices, dummies, strict=True):
                transposed_matrix[storage_index[column], rows] = dummy
        else:
            index = storage_index[product.column_indices[0]]
            transposed_matrix[index, rows] = 1.0 if multiplier is None else multiplier

    process_tiles(fill_tile, products, row_count, values.values())
    transposed_matrix.flags.writeable = False
    return DenseColumns(transposed_matrix, np.array(column_indices, np.intp))


def _build_factor_part(
    product: ColumnProduct, codes: Ints, multiplier: Floats | None
) -> CategoricalColumns:
    cell_count = math.prod([level_count for _, level_count in product.factors])
    table, indices = product.coding_table, np.array(product.column_indices, np.intp)
    return CategoricalColumns(codes, cell_count, table, indices, multiplier)


def _compute_cell_codes(factors: _CrossedFactors, values: _ComponentValues) -> Ints:
    """Combine level codes in mixed radix, with the first factor varying fastest."""
    codes = values[factors[-1][0]]
    for i, level_count in reversed(factors[:-1]):
        codes = codes * level_count + values[i]
    return codes


def _multiply_columns(
    columns: _NumericColumns, values: _ComponentValues, rows: slice
) -> Floats | None:
    product = None
    for i, j in columns:
        column = values[i][rows] if j is None else values[i][rows, j]
        if product is None:
            product = column
            continue
        try:
            with np.errstate(over="raise"):
                product = product * column
        except FloatingPointError:
            raise DataError("An interaction overflows. Rescale its columns.") from None
    return product
