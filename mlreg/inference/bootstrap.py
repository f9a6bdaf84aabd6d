"""The pairs and cluster bootstrap, as refits with resampling counts as weights."""

from collections import Counter
from dataclasses import replace

import numpy as np

from mlreg._typing import Floats, Ints
from mlreg.compute.blocks import AuxiliaryColumn, Block, require_in_memory
from mlreg.compute.parallel import limit_blas_threads, map_parallel, track_progress
from mlreg.errors import ConvergenceError, SeparationError
from mlreg.estimation.problem import OptimizerOptions, Problem
from mlreg.estimation.solution import Solution
from mlreg.estimation.solver import solve_problem
from mlreg.inference.sandwich import Clusters

#: A replication converges to 1e-5 standard errors, far below the Monte Carlo error.
_MIN_TOLERANCE = 1e-10
#: With fewer rows, threads only contend for the global interpreter lock.
_MIN_PARALLEL_ROW_COUNT = 5_000
#: Up to this total frequency weight, the draws equal those for the expanded rows.
_MAX_EXPANDED_ROW_COUNT = 1_000_000


def run_bootstrap(
    solution: Solution, reps: int, seed: int, clusters: Clusters | None
) -> tuple[Floats, Counter[str]]:
    """Return a row of parameters for each successful refit, and the failures by cause.

    Each replication has a separate random stream, so the thread count has no effect.
    """
    problem = solution.working_problem
    rows = require_in_memory(problem.rows, "cov_type='bootstrap'")
    rows = rows.map_blocks(lambda block: replace(block, columns={}))
    problem, frequencies = problem.replace_rows(rows), None
    if problem.weighting == "freq":
        frequencies = rows.collect_values(lambda block: block.weights)

    def run_replication(index: int) -> Floats | str:
        rng = np.random.default_rng([seed, index])
        if clusters is not None:
            resample_counts = _draw_counts(rng, clusters.counts[0])[clusters.codes[0]]
        elif frequencies is not None:
            resample_counts = _draw_frequencies(rng, frequencies) / frequencies
        else:
            resample_counts = _draw_counts(rng, len(rows))
        return _fit_replicate(solution, _multiply_weights(problem, resample_counts))

    # With several blocks, each replication already runs on the thread pool.
    is_parallel = not rows.uses_thread_pool and len(rows) > _MIN_PARALLEL_ROW_COUNT
    with limit_blas_threads():
        runs = (map_parallel if is_parallel else map)(run_replication, range(reps))
        outcomes = list(track_progress(runs, "Bootstrap", reps))
    replicates = [outcome for outcome in outcomes if not isinstance(outcome, str)]
    failures = Counter(outcome for outcome in outcomes if isinstance(outcome, str))
    return np.array(replicates), failures


def _draw_counts(rng: np.random.Generator, unit_count: int) -> Ints:
    """Sample `unit_count` units with replacement; return each unit's draw count."""
    return np.bincount(rng.integers(unit_count, size=unit_count), minlength=unit_count)


def _draw_frequencies(rng: np.random.Generator, frequencies: Floats) -> Ints:
    total_frequency = round(frequencies.sum())
    if total_frequency > _MAX_EXPANDED_ROW_COUNT:
        return rng.multinomial(total_frequency, frequencies / total_frequency)
    offsets = np.cumsum(frequencies) - frequencies
    return np.add.reduceat(_draw_counts(rng, total_frequency), offsets.astype(np.intp))


def _multiply_weights(problem: Problem, resample_counts: np.ndarray) -> Problem:
    """Multiply the weights, and drop zero-weight rows, which would mask separation."""

    def reweight_block(block: Block) -> Block:
        weights = block.apply_weights(block.columns[AuxiliaryColumn.RESAMPLE_COUNT])
        return replace(block, weights=weights, columns={})

    columns = {AuxiliaryColumn.RESAMPLE_COUNT: resample_counts.astype(float)}
    rows = problem.rows.attach_columns(columns).map_blocks(reweight_block)
    return problem.replace_rows(rows.filter_rows(lambda b: b.apply_weights(1.0) > 0))


def _fit_replicate(solution: Solution, problem: Problem) -> Floats | str:
    """Return the estimate of `problem` in working units, or the cause of failure."""
    params, is_at_bound = solution.point.params, solution.coefficients.is_at_bound
    options = problem.refit_options or OptimizerOptions()
    options = replace(options, tol=max(options.tol, _MIN_TOLERANCE))
    start_params = None if is_at_bound.any() else params
    try:
        coefficients = solve_problem(problem, options, start_params).coefficients
    except SeparationError:
        return "separated"
    except ConvergenceError:
        return "not converged"
    if coefficients.limit is not None:
        return "separated"
    if coefficients.is_aliased.any():
        return "collinear"
    # Rescale the reported values linearly, since a bound such as α = 0 is finite there.
    derivatives = problem.layout.compute_scale_derivatives(params)
    replicate = np.zeros(len(params))
    np.divide(coefficients.reported_params, derivatives, replicate, where=~is_at_bound)
    return replicate
