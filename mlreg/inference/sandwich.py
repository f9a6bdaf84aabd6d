"""The meat of each sandwich covariance: estimates of the total score's variance."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, combinations_with_replacement, permutations
from typing import Self

import numpy as np
import pandas as pd

from mlreg._typing import Bools, Floats, Ints, RowValues, UserInput
from mlreg.compute.blocks import AuxiliaryColumn, Block, require_in_memory
from mlreg.compute.parallel import limit_blas_threads, map_parallel
from mlreg.errors import DataError, MLRegError
from mlreg.estimation.linalg import draw_probe_weights, invert_positive_definite_matrix
from mlreg.estimation.problem import (
    InformationType,
    Problem,
    assemble_information,
    compute_row_derivatives,
)
from mlreg.estimation.solution import Solution
from mlreg.formula.model_frame import GroupIndex, ModelFrame

#: Each additional cluster variable doubles the cost of the multiway meat.
_MAX_CLUSTER_VARIABLES = 6
#: With fewer clusters, a 5% z test rejects over 8% of the time, even at equal sizes.
_MIN_CLUSTER_COUNT = 10
#: A hat value above this differs from 1 only by rounding error.
_UNIT_LEVERAGE_THRESHOLD = 1 - 1e-9


@dataclass(frozen=True, eq=False)
class Clusters:
    """The cluster variables: a name and a factor in `group_index` for each."""

    names: tuple[str, ...]
    group_index: GroupIndex

    def __post_init__(self) -> None:
        for name, cluster_count in zip(self.names, self.counts, strict=True):
            if cluster_count < 2:
                raise DataError(
                    "The rows that determine the estimate are all in one cluster of "
                    f"{name}, and a variance requires at least two clusters."
                )

    @classmethod
    def from_groups(cls, groups: UserInput, model_frame: ModelFrame) -> Self:
        """Copy the cluster ids of the model's rows from names, Series or arrays."""
        if isinstance(groups, cls):
            if groups.group_index.row_count != len(model_frame):
                raise DataError(
                    "groups was parsed for a model with other rows: it has "
                    f"{groups.group_index.row_count:,} rows, not {len(model_frame):,}."
                )
            return groups
        names, variables = [], _split_cluster_variables(groups, model_frame)
        for variable in variables:
            name = getattr(variable, "name", None)
            name = variable if np.isscalar(variable) else name
            names.append("the given ids" if name is None else repr(str(name)))
        return cls(tuple(names), model_frame.build_group_index(variables, "groups"))

    @property
    def codes(self) -> tuple[Ints, ...]:
        """For each variable, the cluster of each cell, as consecutive integers."""
        return tuple(factor.codes for factor in self.group_index.factors)

    @property
    def counts(self) -> list[int]:
        """The number of clusters of each variable."""
        return [int(codes.max()) + 1 for codes in self.codes]

    def drop_separated_rows(self, solution: Solution) -> Self:
        """Return the clusters of the rows in ``solution.working_problem``."""
        if (row_filter := solution.separation_filter) is None:
            return self
        rows = solution.original_problem.rows
        return replace(self, group_index=self.group_index.filter_rows(rows, row_filter))

    def generate_intersections(self) -> Iterator[tuple[int, Ints]]:
        """Yield the inclusion–exclusion sign and codes of each subset of variables."""
        for variable_count in range(1, len(self.codes) + 1):
            for codes, *remaining_codes in combinations(self.codes, variable_count):
                for other in remaining_codes:
                    codes = pd.factorize(codes * (other.max() + 1) + other)[0]
                yield (1 if variable_count % 2 else -1), codes

    def collect_warnings(self) -> list[str]:
        """Return messages about too few clusters, and about nested variables."""
        names, codes, counts, messages = self.names, self.codes, self.counts, []
        if min(counts) < _MIN_CLUSTER_COUNT:
            messages.append(
                f"With only {min(counts)} clusters of {names[np.argmin(counts)]}, "
                "standard errors, Wald tests and intervals are unreliable, and "
                "p-values can be far too small."
            )
        for inner, outer in permutations(range(len(counts)), 2):
            parent_codes = np.zeros(counts[inner], codes[outer].dtype)
            parent_codes[codes[inner]] = codes[outer]
            is_nested = (parent_codes[codes[inner]] == codes[outer]).all()
            if is_nested and counts[inner] > counts[outer]:
                messages.append(
                    f"The clusters of {names[inner]} are nested in those of "
                    f"{names[outer]}, so {names[inner]} has no effect on the "
                    "covariance."
                )
                break
        if messages and len(counts) > 1:
            messages.append(
                "For the strata and PSUs of a survey, cluster by one column that "
                "identifies each PSU across strata; ignoring the strata is usually "
                "conservative."
            )
        return messages

    def __str__(self) -> str:
        pairs = zip(self.names, self.counts, strict=True)
        return " and ".join(f"{name} ({count:,} clusters)" for name, count in pairs)


def _split_cluster_variables(
    groups: object, model_frame: ModelFrame
) -> list[UserInput]:
    """List the variables in `groups`. A list with an item per row is one variable."""
    row_count = len(model_frame.table)
    if isinstance(groups, pd.DataFrame):
        variables = [column for _, column in groups.items()]
    elif isinstance(groups, np.ndarray) and groups.ndim == 2:
        variables = list(groups.T)
    elif isinstance(groups, list | tuple):
        is_id_list = len(groups) in (len(model_frame), row_count)
        variables = [groups] if is_id_list else list(groups)
    else:
        variables = [groups]
    if not 1 <= len(variables) <= _MAX_CLUSTER_VARIABLES:
        raise DataError(
            f"groups must name 1 to {_MAX_CLUSTER_VARIABLES} columns, or contain an id "
            f"for each of the {row_count:,} rows, not {len(variables):,} entries."
        )
    return variables


@dataclass(frozen=True, eq=False)
class Leverage:
    """Hat values hᵢ = wᵢ xᵢ′(X′WX)⁻¹xᵢ for blocks of the working problem, as in R.

    wᵢ is the expected information in the linear predictor at `params`, whose dispersion
    is 1 if the fit is perfect. Under frequency weights, hᵢ is that of one replicate.
    """

    problem: Problem
    params: Floats
    inverse_gram: Floats

    @classmethod
    def from_solution(cls, solution: Solution, caller: str) -> Self:
        """Invert X′WX, or raise an error that names `caller`."""
        problem, params = solution.working_problem, solution.point.params
        if solution.point.value == np.inf:
            params = solution.reset_dispersion().coefficients.working_params
        if not has_hat_values(problem, params):
            raise MLRegError(
                f"{caller} requires hat values, which the likelihood "
                f"{type(problem.likelihood).__name__} does not have. Linear, count and "
                "binary models have them, the last without a scale formula. HC0, HC1, "
                "clusters and the bootstrap do not require them."
            )

        def compute_gram(block: Block) -> Floats:
            weights = _compute_information(problem, params, block)[0, 0]
            return block.designs[0].compute_gram(block.apply_weights(weights))

        gram = problem.rows.map_reduce(compute_gram)
        # A probability of exactly 0 or 1 has zero information and zero leverage.
        inverse_gram = invert_positive_definite_matrix(
            gram + np.diag(gram.diagonal() == 0)
        )
        if inverse_gram is None:
            raise MLRegError(f"{caller} requires hat values, but X′WX is singular.")
        return cls(problem, params, inverse_gram)

    def compute_working_weights(self, block: Block) -> RowValues:
        """Return wᵢ for each row."""
        information = _compute_information(self.problem, self.params, block)[0, 0]
        return apply_sampling_weights(self.problem, block, information)

    def compute_hat_values(self, block: Block) -> Floats:
        """Return hᵢ for each row. A value within rounding error of 1 is exactly 1."""
        design, weights = block.designs[0], self.compute_working_weights(block)
        hat_values = weights * design.compute_bilinear_form(self.inverse_gram, design)
        return np.where(hat_values > _UNIT_LEVERAGE_THRESHOLD, 1.0, hat_values)


def has_hat_values(problem: Problem, params: Floats) -> bool:
    """Return whether the coefficients are those of one weighted regression."""
    if problem.likelihood.n_predictors != 1:
        return False
    information = _compute_information(problem, params, problem.rows.prototype)
    return [j for i, j in information if i == 0] == [0]


def _compute_information(
    problem: Problem, params: Floats, block: Block
) -> Mapping[tuple[int, int], RowValues]:
    """Return the rows' expected information for each pair of predictors, if defined."""
    with np.errstate(all="ignore"):
        method = problem.likelihood.expected_information
        return problem.call_likelihood(method, params, block) or {}


def apply_sampling_weights(
    problem: Problem, block: Block, values: RowValues
) -> RowValues:
    """Multiply `values` by the weights only if they are sampling weights."""
    return block.apply_weights(values) if problem.weighting == "sampling" else values


def compute_row_scores(
    problem: Problem, params: Floats, block: Block
) -> Sequence[RowValues]:
    """Return each row's unweighted score with respect to each predictor."""
    with np.errstate(all="ignore"):
        derivatives = compute_row_derivatives(
            problem, params, block, InformationType.NONE
        )
    return derivatives.score


def collect_unseparated_mask(solution: Solution, caller: str) -> Bools | None:
    """Return a mask of the unseparated rows, or None if no row is separated."""
    if solution.separation_filter is None:
        return None
    rows = require_in_memory(solution.original_problem.rows, caller)
    return rows.collect_values(solution.separation_filter)


def sum_score_products(
    problem: Problem, params: Floats, block: Block, multipliers: RowValues = 1.0
) -> Floats:
    """Return Σ mᵢsᵢsᵢ′ over the rows' scores sᵢ and `multipliers` mᵢ."""
    scores = compute_row_scores(problem, params, block)
    multipliers = apply_sampling_weights(problem, block, multipliers)
    pairs = combinations_with_replacement(range(len(scores)), 2)
    products = {(i, j): scores[i] * scores[j] * multipliers for i, j in pairs}
    return assemble_information(problem.layout, block, products)


def compute_leverage_adjusted_meat(
    solution: Solution, exponent: int, caller: str
) -> tuple[Floats, Floats | None]:
    """Return Σ sᵢsᵢ′ / (1 − hᵢ)^`exponent`, and a direction of undefined variance.

    The direction is a random combination of (X′WX)⁻¹xᵢ over the rows with hᵢ = 1,
    scaled to one standard error. It is None if there are no such rows.
    """
    problem, params = solution.working_problem, solution.point.params
    leverage = Leverage.from_solution(solution, caller)
    standard_errors = np.sqrt(leverage.inverse_gram.diagonal())
    probe = draw_probe_weights(len(standard_errors)) * standard_errors

    def sum_block(block: Block) -> tuple[Floats, Floats]:
        hat_complements = 1 - leverage.compute_hat_values(block)
        row_sum = np.zeros(len(probe))
        if len(row_indices := np.flatnonzero(hat_complements == 0)):
            unit_leverage_block = block.take_rows(row_indices)
            design = unit_leverage_block.designs[0]
            weights = leverage.compute_working_weights(unit_leverage_block)
            row_sum = design.to_dense() @ (weights * design.dot(probe))
        multipliers = np.where(hat_complements > 0, hat_complements, 1) ** -exponent
        return sum_score_products(problem, params, block, multipliers), row_sum

    meat, row_sum = problem.rows.map_reduce(sum_block)
    if not row_sum.any():
        return meat, None
    direction = leverage.inverse_gram @ row_sum
    direction /= np.sqrt(direction @ row_sum)
    return meat, np.pad(direction, (0, len(meat) - len(direction)))


def compute_cluster_meat(
    problem: Problem, params: Floats, clusters: Clusters
) -> Floats:
    """Return the multiway meat of Cameron, Gelbach and Miller.

    Each intersection of variables adds ±G / (G − 1) Σ SS′ over its G cluster totals S.
    """
    meat = np.zeros((len(params), len(params)))
    for sign, codes in clusters.generate_intersections():
        cluster_sizes = clusters.group_index.count_rows(codes)
        columns = {AuxiliaryColumn.CLUSTER: clusters.group_index.expand_to_rows(codes)}
        clustered_problem = problem.replace_rows(problem.rows.attach_columns(columns))
        factor = sign * len(cluster_sizes) / (len(cluster_sizes) - 1)
        meat += factor * _compute_one_way_meat(clustered_problem, params, cluster_sizes)
    return meat


def _compute_one_way_meat(
    problem: Problem, params: Floats, cluster_sizes: Ints
) -> Floats:
    # An intersection can be mostly singletons, whose totals would be an n × k array.
    # If they exceed 10% of the rows, they are assigned to group 0, which is discarded,
    # and are summed by row.
    is_singleton = (cluster_sizes == 1) & (
        10 * np.count_nonzero(cluster_sizes == 1) > cluster_sizes.sum()
    )
    group_codes = np.where(is_singleton, 0, np.cumsum(~is_singleton))

    def compute_weighted_scores(block: Block) -> list[RowValues]:
        scores = compute_row_scores(problem, params, block)
        return [block.apply_weights(score) for score in scores]

    def sum_singleton_products(block: Block) -> Floats:
        mask = is_singleton[block.columns[AuxiliaryColumn.CLUSTER]]
        multipliers = block.apply_weights(mask) if problem.weighting == "freq" else mask
        return sum_score_products(problem, params, block, multipliers)

    cluster_totals = problem.rows.sum_by_group(
        compute_weighted_scores,
        lambda block: group_codes.take(block.columns[AuxiliaryColumn.CLUSTER]),
        int(group_codes.max()) + 1,
    )[1:]
    with limit_blas_threads():  # Threads slow down the product of a narrow matrix.
        meat = cluster_totals.T @ cluster_totals
    if is_singleton.any():
        meat += problem.rows.map_reduce(sum_singleton_products)
    return meat


def compute_newey_west_meat(solution: Solution, params: Floats, maxlags: int) -> Floats:
    """Return Σ (1 − |t − u| / L) sₜsᵤ′ over |t − u| < L, where L = `maxlags` + 1.

    It equals Σ MₜMₜ′ / L over the moving sums Mₜ of L scores, so the cost does not
    depend on L. A row with frequency weight w spans w periods. A separated row spans
    its periods with a score of zero.
    """
    problem, window_size = solution.working_problem, maxlags + 1

    def compute_durations(block: Block) -> Floats:
        ones = np.ones(len(block))
        return block.apply_weights(ones) if problem.weighting == "freq" else ones

    def build_series(block: Block) -> Floats:
        row_starts = block.columns[AuxiliaryColumn.START_PERIOD]
        row_scores = compute_row_scores(problem, params, block)
        scores = [
            design.to_dense() * apply_sampling_weights(problem, block, score)
            for design, score in zip(block.designs, row_scores, strict=True)
        ]
        return np.vstack([row_starts, row_starts + compute_durations(block), *scores])

    all_rows = require_in_memory(solution.original_problem.rows, "HAC")
    durations = all_rows.collect_values(compute_durations)
    start_times = np.cumsum(durations) - durations
    if (is_unseparated := collect_unseparated_mask(solution, "HAC")) is not None:
        start_times = start_times[is_unseparated]
    rows = problem.rows.attach_columns({AuxiliaryColumn.START_PERIOD: start_times})
    meat, end_time = np.zeros((len(params), len(params))), 0.0
    buffer = np.zeros((2 + len(params), 0))
    for series in map_parallel(build_series, require_in_memory(rows, "HAC").blocks):
        buffer = np.hstack([buffer[:, buffer[1] > end_time - window_size], series])
        meat += _sum_window_products(buffer, window_size, end_time, series[1, -1])
        end_time = series[1, -1]
    return (
        meat
        + _sum_window_products(buffer, window_size, end_time, end_time + window_size)
    ) / window_size


def _sum_window_products(
    series: Floats, window_size: int, start: float, stop: float
) -> Floats:
    """Return Σ MₜMₜ′ over `start` < t ≤ `stop`, for sums of `window_size` periods.

    Each column of `series` holds a row's start time, end time and scores.
    """
    start_times, end_times, scores = series[0], series[1], series[2:]
    score_sums = np.cumsum(scores * (end_times - start_times), axis=1)

    def interpolate_totals(times: Floats) -> Floats:
        rows = np.minimum(np.searchsorted(end_times, times), len(end_times) - 1)
        remaining_periods = end_times[rows] - np.clip(
            times, start_times[rows], end_times[rows]
        )
        return score_sums.take(rows, axis=1) - remaining_periods * scores.take(
            rows, axis=1
        )

    # Between knots Mₜ is linear, so Σ M² = n mean² + slope² (n³ − n) / 12 on n periods.
    knots = np.append([series[:2], series[:2] + window_size], [start, stop])
    knots = np.unique(knots.clip(start, stop))
    moving_sums = interpolate_totals(knots) - interpolate_totals(knots - window_size)
    lengths = np.diff(knots)
    slopes = np.diff(moving_sums) / lengths
    means = (moving_sums[:, 1:] - slopes * (lengths - 1) / 2) * np.sqrt(lengths)
    trends = slopes[:, lengths > 1] * np.sqrt((lengths**3 - lengths)[lengths > 1] / 12)
    return means @ means.T + trends @ trends.T
