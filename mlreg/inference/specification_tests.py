"""Tests of the link function, of heteroskedasticity and of normality."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from mlreg._typing import Floats, RowValues
from mlreg.compute.blocks import Block
from mlreg.compute.design_matrix import CategoricalColumns, DenseColumns, DesignMatrix
from mlreg.errors import ConvergenceError, MLRegError, SeparationError
from mlreg.estimation.collinearity import compute_orthogonalization, find_bases
from mlreg.estimation.linalg import invert_positive_definite_matrix
from mlreg.estimation.problem import (
    InformationType,
    ParameterLayout,
    Problem,
    evaluate_objective,
)
from mlreg.estimation.solution import Solution
from mlreg.estimation.solver import solve_problem
from mlreg.formula.design_spec import DesignSpec
from mlreg.frames.factor import Column
from mlreg.inference.constraints import check_dispersion
from mlreg.inference.covariance import Covariance
from mlreg.inference.hypothesis_parser import Hypothesis
from mlreg.inference.sandwich import collect_unseparated_mask, compute_row_scores
from mlreg.inference.wald import (
    Test,
    UntestableError,
    compute_wald_statistic,
    run_wald_test,
)
from mlreg.likelihoods.base import Likelihood

#: Returns the two designs that a score test adds: nuisance and tested columns.
type AddedDesigns = Callable[[Block], tuple[DesignMatrix, DesignMatrix]]
#: Returns the row multipliers of the added columns, by the index of each predictor.
type PredictorMultipliers = Callable[[Block], Mapping[int, RowValues]]


def _is_simple_sample(solution: Solution, covariance: Covariance) -> bool:
    has_sampling_weights = solution.original_problem.weighting == "sampling"
    return covariance.assumes_independence and not has_sampling_weights


def check_simple_sample(
    solution: Solution, covariance: Covariance, caller: str
) -> None:
    """Raise an error that names `caller` unless the rows are a simple random sample."""
    if not _is_simple_sample(solution, covariance):
        raise UntestableError(
            f"{caller} is not valid with clusters, HAC or sampling_weights. Use "
            "link_test or the diagnostic plots."
        )


def run_link_test(solution: Solution, covariance: Covariance) -> Test:
    """Refit on the linear predictor η and η², and test η² (Pregibon's link test)."""
    problem, likelihood = solution.working_problem, solution.working_problem.likelihood
    if likelihood.n_predictors != 1 or np.isfinite(likelihood.bounds).any():
        raise _create_unsupported_error("link_test", "one linear predictor and a link")
    check_dispersion(solution.coefficients)
    if (
        likelihood.response_type == "categorical"
        and likelihood.shift_invariant
        and solution.separation_filter is not None
        and problem.rows.has_matching_row(lambda block: not block.y[1:].all())
    ):
        raise UntestableError(
            "link_test requires a finite x′β, but under this separation the cut-points "
            "diverge from each other. Merge the outcomes that are separated."
        )
    powers = range(likelihood.shift_invariant, 3)  # Cut-points absorb the intercept.
    build_polynomial = _create_polynomial_builder(solution)

    def replace_design(block: Block) -> Block:
        designs = build_polynomial(block, powers), *block.designs[1:]
        return replace(block, designs=designs, offsets=(None, *block.offsets[1:]))

    names = ("Intercept", "x′β", "(x′β)²")[powers.start :], *problem.layout.names[1:]
    layout = replace(problem.layout, names=names)
    rows = problem.rows.map_blocks(replace_design)
    try:
        refit = solve_problem(replace(problem, layout=layout, rows=rows))
    except (SeparationError, ConvergenceError) as error:
        raise UntestableError(f"The refit of link_test failed. {error}") from error
    square_index, coefficients = len(powers) - 1, refit.coefficients
    if not np.isfinite(coefficients.reported_params[square_index]):
        raise UntestableError(
            "link_test has nothing to test: the square of x′β is collinear or "
            "separated, as it is when x′β has fewer than three distinct values."
        )
    check_dispersion(coefficients)
    if clusters := covariance.create_estimator(solution).clusters:
        options = {**covariance.options, "groups": clusters}
        covariance = replace(covariance, options=options)
    covariance = covariance.create_estimator(refit).compute_covariance()
    row = coefficients.basis.transform_combinations(np.eye(layout.size)[[square_index]])
    if covariance.is_undefined_for(row).any():
        raise UntestableError("link_test depends on a row with a hat value of 1.")
    null_hypothesis = Hypothesis(row, np.zeros(1), ("the square of x′β adds nothing",))
    test = run_wald_test(
        refit.point.params, covariance.matrix, null_hypothesis, covariance.df
    )
    return replace(test, name="Link test")


def run_heteroskedasticity_test(
    solution: Solution,
    covariance: Covariance,
    terms: tuple[DesignSpec, Mapping[str, Column]] | None,
    description: str,
) -> Test:
    """Test whether the error's variance depends on `terms`, or on the regressors."""
    multipliers = _create_scale_multipliers(solution)
    robust_cov = _select_robust_covariance(solution, covariance, "het_test")
    solution, build_design = _attach_terms(solution, terms)
    statistic, df = _compute_added_variable_score(
        solution,
        lambda block: (DesignMatrix.from_constant(len(block)), build_design(block)),
        multipliers,
        robust_cov,
    )
    test_name = "Robust LM" if robust_cov else "LM"
    if solution.working_problem.likelihood.has_normal_errors and not robust_cov:
        # Koenker's form estimates Var(e²), which is 2 under normality.
        moments = _compute_residual_moments(solution)
        if (variance := moments[4] - 2 * moments[2] + 1) < 1e-12:
            raise UntestableError("het_test is undefined: |residual| is constant.")
        test_name, statistic = "Koenker's", 2 * statistic / variance
    null_hypothesis = f"the error's variance does not depend on {description}"
    test_name += " test of heteroskedasticity"
    return Test.from_statistic(test_name, null_hypothesis, statistic, df)


def run_normality_test(solution: Solution, covariance: Covariance) -> Test:
    """Run the Jarque–Bera test of a linear model, or add η² and η³ to a probit."""
    problem, likelihood = solution.working_problem, solution.working_problem.likelihood
    hypothesis = "the error has the normal's skewness and kurtosis"
    if likelihood.has_normal_errors:
        check_dispersion(solution.coefficients)
        check_simple_sample(solution, covariance, "The Jarque–Bera test")
        mean = _compute_residual_moments(solution)[1]
        m2, m3, m4 = _compute_residual_moments(solution, mean)[2:]
        statistic = problem.nobs * (m3**2 / m2**3 / 6 + (m4 / m2**2 - 3) ** 2 / 24)
        return Test.from_statistic("Jarque–Bera test", hypothesis, statistic, 2)
    link = likelihood.latent_link
    if link is None or link.name != "probit" or likelihood.ancillary:
        requirement = "a normal error: Probit or LinearML"
        raise _create_unsupported_error("normality_test", requirement)
    robust_cov = _select_robust_covariance(solution, covariance, "normality_test")
    build_polynomial = _create_polynomial_builder(solution)
    statistic, df = _compute_added_variable_score(
        solution,
        lambda b: (build_polynomial(b, (0, 1)), build_polynomial(b, (2, 3))),
        lambda block: {0: 1.0},
        robust_cov,
    )
    test_name = "Robust LM" if robust_cov else "LM"
    return Test.from_statistic(
        f"{test_name} test of normality", hypothesis, statistic, df
    )


def _create_unsupported_error(caller: str, requirement: str) -> MLRegError:
    return MLRegError(f"{caller} is defined only for models with {requirement}.")


def _select_robust_covariance(
    solution: Solution, covariance: Covariance, caller: str
) -> Covariance | None:
    """Check that a score test is defined. Return `covariance` if it must be robust."""
    check_dispersion(solution.coefficients)
    if solution.working_problem.penalty:
        raise UntestableError(
            f"{caller} is a score test, which a fit with Firth's penalty does not have."
        )
    return None if _is_simple_sample(solution, covariance) else covariance


def _compute_added_variable_score(
    solution: Solution,
    build_added_designs: AddedDesigns,
    multipliers: PredictorMultipliers,
    robust_covariance: Covariance | None,
) -> tuple[float, int]:
    """Return the LM statistic of the tested columns, and its degrees of freedom.

    It uses the expected information, and omits columns that the model already spans.
    """
    problem, params = solution.working_problem, solution.point.params
    tested_column_count = build_added_designs(problem.rows.prototype)[1].column_count
    problem, expansion = _augment_problem(problem, build_added_designs, multipliers)
    params = expansion[:, : len(params)] @ params
    point = evaluate_objective(problem, params, InformationType.EXPECTED)
    information = expansion.T @ point.information @ expansion
    is_independent = np.isfinite(compute_orthogonalization(information)[1])
    df = int(is_independent[len(is_independent) - tested_column_count :].sum())
    expansion = expansion[:, is_independent]
    variance = invert_positive_definite_matrix(
        expansion.T @ point.information @ expansion
    )
    if not df or variance is None:
        raise UntestableError(
            "There is nothing to test: the model already spans the columns that this "
            "test would add, as it does with only an intercept or one factor."
        )
    step, max_rank = variance @ (point.gradient @ expansion), None
    if robust_covariance is not None:
        covariance = replace(robust_covariance, small_sample=False)
        solution = replace(solution, working_problem=problem)
        meat = covariance.create_estimator(solution).compute_meat(params)
        variance = variance @ (expansion.T @ meat @ expansion) @ variance
        max_rank = covariance.max_rank
    hypothesis = Hypothesis(np.eye(len(step))[-df:], np.zeros(df), ("the added terms",))
    return compute_wald_statistic(step, variance, hypothesis, max_rank), df


def _augment_problem(
    problem: Problem, build_designs: AddedDesigns, multipliers: PredictorMultipliers
) -> tuple[Problem, Floats]:
    """Append a copy of the added columns to each predictor that has a multiplier.

    Also return the matrix that maps (original, added) parameters to the new layout.
    """
    layout, prototype = problem.layout, problem.rows.prototype
    predictor_indices = multipliers(prototype).keys()
    added_column_count = sum(design.column_count for design in build_designs(prototype))

    def augment_block(block: Block) -> Block:
        designs, added_matrices = list(block.designs), build_designs(block)
        for i, multiplier in multipliers(block).items():
            for added_matrix in added_matrices:
                designs[i] = _append_columns(designs[i], added_matrix, multiplier)
        return replace(block, designs=tuple(designs))

    names, is_scalar = list(layout.names), list(layout.is_scalar)
    indices: list[int] = []
    for i, parameter_slice in enumerate(layout.slices):
        indices += range(parameter_slice.start, parameter_slice.stop)
        if i in predictor_indices:
            names[i], is_scalar[i] = (*names[i], *range(added_column_count)), False
            indices += range(layout.size, layout.size + added_column_count)
    expansion = np.eye(layout.size + added_column_count)[indices]
    layout = replace(layout, names=tuple(names), is_scalar=tuple(is_scalar))
    rows = problem.rows.map_blocks(augment_block)
    return replace(problem, layout=layout, rows=rows), expansion


def _append_columns(
    design: DesignMatrix, added_design: DesignMatrix, multiplier: RowValues
) -> DesignMatrix:
    """Append `added_design`, scaled by `multiplier`. Factors remain integer-coded."""
    multiplier = np.broadcast_to(multiplier, design.row_count)
    parts = list(design.parts)
    for part in added_design.parts:
        columns = part.columns + design.column_count
        if isinstance(part, CategoricalColumns):
            values = part.scale_rows(multiplier)
            parts.append(replace(part, columns=columns, values=values))
        else:
            parts.append(DenseColumns(part.to_dense() * multiplier, columns))
    column_count = design.column_count + added_design.column_count
    return DesignMatrix(tuple(parts), design.row_count, column_count)


def _create_scale_multipliers(solution: Solution) -> PredictorMultipliers:
    """Return the predictors' derivatives in the error's log scale, up to a constant."""
    problem, likelihood = solution.working_problem, solution.working_problem.likelihood
    if likelihood.n_predictors == 1 and likelihood.has_method("expected_information"):
        for i, name in enumerate(likelihood.ancillary, 1):
            if name in likelihood.error_scale_names:
                return lambda block: {i: 1.0}
        if likelihood.latent_link is not None:  # The scale divides every predictor.
            params = solution.point.params
            return lambda b: dict(enumerate(problem.compute_predictors(params, b)))
    requirement = "an error term: linear, censored, binary choice and ordered ones"
    raise _create_unsupported_error("het_test", requirement)


def _attach_terms(
    solution: Solution, terms: tuple[DesignSpec, Mapping[str, Column]] | None
) -> tuple[Solution, Callable[[Block], DesignMatrix]]:
    """Attach the variables of `terms`, and return a builder of their working design."""
    if terms is None:
        return solution, lambda block: block.designs[0]
    design_spec, variables = terms
    if (is_unseparated := collect_unseparated_mask(solution, "het_test")) is not None:
        row_indices = np.flatnonzero(is_unseparated)
        variables = {name: column[row_indices] for name, column in variables.items()}
    rows = solution.working_problem.rows.attach_columns(variables)

    def build_design(block: Block) -> DesignMatrix:
        columns = {name: block.columns[name] for name in variables}
        return design_spec.build_matrix(columns, len(block))

    term_rows = rows.map_blocks(lambda b: Block(b.y, (build_design(b),), (None,)))
    layout = ParameterLayout(Likelihood(), (design_spec.column_names,), (False,))
    (basis,) = find_bases(Problem(layout, term_rows))
    problem = solution.working_problem.replace_rows(rows)
    solution = replace(solution, working_problem=problem)
    return solution, lambda block: basis.transform_design(build_design(block))


def _create_polynomial_builder(
    solution: Solution,
) -> Callable[[Block, Sequence[int]], DesignMatrix]:
    """Return a builder of designs from powers of the centred linear predictor."""
    problem = solution.working_problem

    def compute_predictor(block: Block) -> RowValues:
        return problem.compute_predictors(solution.point.params, block)[0]

    # Subtracting one row's value first makes a constant predictor exactly zero.
    origin = compute_predictor(problem.rows.prototype)[0]
    weighted_sum, total_weight = problem.rows.map_reduce(
        lambda b: (b.sum_weighted(compute_predictor(b) - origin), b.sum_weighted(1.0))
    )

    def build_polynomial(block: Block, powers: Sequence[int]) -> DesignMatrix:
        centred_eta = compute_predictor(block) - origin - weighted_sum / total_weight
        return DesignMatrix.from_columns(
            np.array([centred_eta**power for power in powers])
        )

    return build_polynomial


def _compute_residual_moments(solution: Solution, centre: float = 0.0) -> Floats:
    """Return moments 0 to 4 about `centre` of a linear fit's standardised residuals."""
    problem, params = solution.working_problem, solution.point.params

    def sum_powers(block: Block) -> Floats:
        sigma = np.exp(problem.compute_predictors(params, block)[1] / 2)
        residuals = compute_row_scores(problem, params, block)[0] * sigma - centre
        squares = residuals * residuals
        powers = 1.0, residuals, squares, squares * residuals, squares * squares
        return np.array([block.sum_weighted(power) for power in powers])

    power_sums = problem.rows.map_reduce(sum_powers)
    return power_sums / power_sums[0]
