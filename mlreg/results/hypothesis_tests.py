"""Wald, likelihood-ratio and score tests of hypotheses, terms and nested fits."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import pandas as pd

from mlreg.compute.parallel import track_progress
from mlreg.errors import ConvergenceError, MLRegError, check_option, warn
from mlreg.inference import constraints, likelihood_tests, term_tests
from mlreg.inference.constraints import Constraint, build_nesting_constraint
from mlreg.inference.goodness_of_fit import LocalMaximumError, run_constraint_wald_test
from mlreg.inference.hypothesis_parser import Hypothesis, parse_hypothesis
from mlreg.inference.likelihood_tests import check_nonrobust, compute_score_statistic
from mlreg.inference.term_tests import ModelTerm, create_term_mask, list_model_terms
from mlreg.inference.wald import BoundaryTest, Test, UntestableError
from mlreg.results.state import FitState
from mlreg.results.summary import warn_if_overdispersed

#: A term to test, and the terms that are excluded from both models of its test.
type TermComparison = tuple[ModelTerm, Sequence[ModelTerm]]


def parse_model_hypothesis(state: FitState, hypothesis: object) -> Hypothesis:
    """Parse a hypothesis about all the parameters, on the reported scale."""
    layout = state.layout
    if not state.kind.has_term_hypotheses:
        return parse_hypothesis(hypothesis, layout.labels)
    terms = {t.name: t.indices for t in list_model_terms(state.model_spec, layout)}
    return parse_hypothesis(hypothesis, layout.labels, terms, layout.coefficient_count)


def resolve_hypothesis(
    state: FitState, hypothesis: object, linearize: bool = False
) -> tuple[FitState, FitState | None, Constraint]:
    """Return the full fit, any nested fit, and the constraint on the full fit."""
    if not isinstance(hypothesis, FitState):
        parsed_hypothesis = parse_model_hypothesis(state, hypothesis)
        constraint = constraints.build_constraint(
            state.coefficients, parsed_hypothesis, linearize
        )
        return state, None, constraint
    nested, full = sorted([hypothesis, state], key=lambda fit: fit.parameter_count)
    label = f"The smaller model holds: {nested.model_spec.formula or 'fewer columns'}"
    constraint = build_nesting_constraint(nested.solution, full.solution, label)
    if nested.covariance.is_robust and not full.covariance.is_robust:
        raise MLRegError(
            "A test of nested results uses the covariance of the larger, but only the "
            f"smaller has a robust one ({nested.covariance.cov_type}). Call with_cov "
            "on the larger too."
        )
    return full, nested, constraint


def run_wald_test(state: FitState, hypothesis: object) -> Test:
    """Implement `Result.wald_test`."""
    full, _, constraint = resolve_hypothesis(state, hypothesis, linearize=True)
    warn_if_overdispersed(full)
    return run_constraint_wald_test(full.coefficients, full.covariance, constraint)


def run_lr_test(state: FitState, hypothesis: object) -> Test:
    """Implement `Result.lr_test`."""
    check_nonrobust(state.covariance, "The LR test")
    full, nested, constraint = resolve_hypothesis(state, hypothesis)
    warn_if_overdispersed(full)
    statistic = _compute_lr_statistic(full, nested, constraint)
    name = "Penalised likelihood" if full.statistics.has_penalty else "Likelihood"
    labels = constraint.original.labels
    test = Test.from_statistic(f"{name}-ratio test", labels, statistic, constraint.df)
    return BoundaryTest.from_test(test) if constraint.boundary else test


def run_lm_test(state: FitState, hypothesis: object) -> Test:
    """Implement `Result.lm_test`."""
    full, _, constraint = resolve_hypothesis(state, hypothesis)
    warn_if_overdispersed(full)
    statistic = compute_score_statistic(full.solution, full.covariance, constraint)
    test_name = (
        "Robust score (LM) test" if full.covariance.is_robust else "Score (LM) test"
    )
    labels = constraint.original.labels
    return Test.from_statistic(test_name, labels, statistic, constraint.df)


def choose_test_type(state: FitState, test: str | None) -> str:
    """Validate the `test` argument of a table of tests, or choose its default."""
    warn_if_overdispersed(state)
    if test is None and state.covariance.small_sample:
        return "F"
    if test is None:
        return "wald" if state.covariance.is_robust else "lr"
    check_option("test", test, ("lr", "wald", "lm", *["F"] * state.kind.has_f_test))
    if test == "lr":
        check_nonrobust(state.covariance, "The LR test")
    return test


def list_testable_terms(state: FitState) -> list[ModelTerm]:
    """Return the terms of the model, except for intercepts."""
    if not (terms := list_model_terms(state.model_spec, state.layout)):
        raise MLRegError("The model has no terms. Use wald_test or lr_test.")
    return [term for term in terms if term.factors]


def list_anova_comparisons(state: FitState, anova_type: int) -> list[TermComparison]:
    """Pair each term with the later terms (type 1) or its interactions (type 2)."""
    check_option("type", anova_type, (1, 2))
    terms = list_testable_terms(state)
    if anova_type == 1:
        return [(term, terms[i + 1 :]) for i, term in enumerate(terms)]
    interactions = [term for term in terms if len(term.factors) > 1]
    return [
        (term, [other for other in interactions if other.has_marginal_term(term)])
        for term in terms
    ]


def run_term_tests(
    state: FitState, comparisons: Sequence[TermComparison], test: str | None
) -> pd.DataFrame:
    """Test each term in the model without the terms that are paired with it."""
    test_type = choose_test_type(state, test)
    tester, tests = term_tests.TermTests(state.solution, state.covariance), {}
    compute_statistic = {
        "lr": tester.compute_lr_statistic,
        "lm": tester.compute_score_statistic,
    }.get(test_type, tester.compute_wald_statistic)
    for term, excluded_terms in track_progress(comparisons, "Terms"):
        masks = [
            create_term_mask(t, state.layout.size) for t in ([term], excluded_terms)
        ]
        df, compute_chi2 = tester.compute_df(*masks), partial(compute_statistic, *masks)
        tests[term.name] = _run_row_test(state, term.name, test_type, df, compute_chi2)
    return tabulate_tests(tests, test_type)


def run_nested_test(
    full: FitState,
    nested: FitState,
    name: str,
    test_type: str,
    constraint: Constraint | None = None,
) -> Test:
    """Test `nested` against `full`, for a row of a table. Equal ranks give NaN."""
    if constraint is None:
        if nested.parameter_count == full.parameter_count:
            return _run_row_test(full, name, test_type, 0, lambda: math.nan)
        constraint = resolve_hypothesis(full, nested)[2]

    def compute_chi2() -> float:
        if test_type == "lr":
            return _compute_lr_statistic(full, nested, constraint)
        if test_type == "lm":
            return compute_score_statistic(full.solution, full.covariance, constraint)
        return constraints.compute_constraint_wald_statistic(
            full.coefficients, full.covariance, constraint
        )

    return _run_row_test(full, name, test_type, constraint.df, compute_chi2)


def get_f_scale(state: FitState) -> tuple[float, int]:
    """Return the ratio of F to Wald's χ² / df, and the denominator df of F."""
    if state.covariance.df is not None:
        return 1.0, state.covariance.df
    if not state.covariance.is_model_based:
        return 1.0, state.df_resid
    # The covariance uses RSS / n, and F uses RSS / (n − k).
    return state.df_resid / state.statistics.nobs, state.df_resid


def tabulate_tests[Key](
    tests: Mapping[Key, Test], test_type: str, index_name: str = "term"
) -> pd.DataFrame:
    """Return a frame with one row for each test."""
    attributes = ["statistic", "df", *["df_denom"] * (test_type == "F"), "pvalue"]
    columns = {name: [getattr(t, name) for t in tests.values()] for name in attributes}
    columns["p_value"] = columns.pop("pvalue")
    return pd.DataFrame(columns, pd.Index(list(tests), name=index_name))


def _compute_lr_statistic(
    full: FitState, nested: FitState | None, constraint: Constraint
) -> float:
    solution = full.solution
    check_nonrobust(full.covariance, "The LR test")
    constraints.check_dispersion(full.coefficients)
    if constraint.boundary:
        likelihood_tests.check_boundary(solution, constraint)
    # On a bound, the statistic must be exactly 0 if the constraint already holds.
    if (
        nested is None
        or full.statistics.has_penalty
        or likelihood_tests.is_satisfied(solution, constraint)
    ):
        loglike = likelihood_tests.compute_constrained_loglike(solution, constraint)
    else:
        loglike = nested.statistics.loglike
    return likelihood_tests.compute_constraint_lr_statistic(
        solution, constraint, loglike
    )


def _run_row_test(
    state: FitState,
    name: str,
    test_type: str,
    df: int,
    compute_chi2: Callable[[], float],
) -> Test:
    """Run the test of one table row. An undefined statistic is NaN, with a warning."""
    try:
        statistic = compute_chi2() if df else math.nan
    except LocalMaximumError:
        raise
    except (UntestableError, ConvergenceError) as error:
        reason = getattr(error, "reason", f"the refit failed. {error}")
        warn(f"There is no test of {name!r}: {reason}")
        statistic = math.nan
    if test_type != "F" or not state.kind.has_f_test:
        return Test.from_statistic(test_type, name, statistic, df)
    scale, df_denom = get_f_scale(state)
    return Test.from_statistic("F", name, statistic * scale / max(df, 1), df, df_denom)
