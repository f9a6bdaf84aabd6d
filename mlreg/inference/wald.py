"""Test results, and Wald tests and intervals."""

import html
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Self

import numpy as np
import scipy

from mlreg._typing import Floats
from mlreg.errors import MLRegError, format_values
from mlreg.estimation.linalg import compute_column_scales
from mlreg.inference.hypothesis_parser import Hypothesis

#: A correlation matrix with an eigenvalue below this is numerically singular.
_MIN_EIGENVALUE = 1e-12
_MAX_DISPLAYED_RESTRICTIONS = 12


def check_alpha(alpha: float) -> None:
    """Raise an error unless `alpha` is a significance level in (0, 0.5]."""
    if isinstance(alpha, Real) and 0.5 < alpha < 1:
        raise MLRegError(
            f"alpha={alpha:g} would give a {100 * (1 - alpha):.6g}% interval, since "
            f"intervals cover 1 - alpha. For a {100 * alpha:.6g}% interval, pass "
            f"alpha={1 - alpha:.6g}."
        )
    if not (isinstance(alpha, Real) and 0 < alpha < 1):
        raise MLRegError(
            f"alpha must lie between 0 and 0.5, not {alpha!r}. For a 95% interval, "
            "pass alpha=0.05."
        )


def compute_critical_value(alpha: float, df: int | None) -> float:
    """Return the two-sided critical value of t, or of the normal if `df` is None."""
    check_alpha(alpha)
    if df is None:
        return -scipy.special.ndtri(alpha / 2)
    return -scipy.special.stdtrit(df, alpha / 2)


def compute_z_statistics(estimates: Floats, std_errors: Floats) -> Floats:
    """Return `estimates` / `std_errors`, or NaN where a standard error is zero."""
    return estimates / np.where(std_errors > 0, std_errors, np.nan)


def compute_two_sided_p_values(statistics: Floats, df: int | None) -> Floats:
    """Return the p-values of t, or of the normal if `df` is None."""
    if df is None:
        return 2 * scipy.special.ndtr(-np.abs(statistics))
    return 2 * scipy.special.stdtr(df, -np.abs(statistics))


def compute_wald_columns(
    estimates: Floats, std_errors: Floats, alpha: float, df: int | None
) -> dict[str, Floats]:
    """Return the standard columns of a table of estimates."""
    statistics = compute_z_statistics(estimates, std_errors)
    half_width = compute_critical_value(alpha, df) * std_errors
    return {
        "estimate": estimates,
        "std_error": std_errors,
        "statistic": statistics,
        "p_value": compute_two_sided_p_values(statistics, df),
        "conf_low": estimates - half_width,
        "conf_high": estimates + half_width,
    }


class UntestableError(MLRegError):
    """The hypothesis is well formed, but the test is undefined for this fit."""

    def __init__(self, reason: str, hypothesis: Sequence[str] = ()) -> None:
        self.reason = reason
        prefix = f"{format_values(hypothesis, 3)} can't be tested: "
        super().__init__(prefix + reason if hypothesis else reason)


@dataclass(frozen=True, repr=False)
class Test:
    """The outcome of a hypothesis test.

    Attributes
    ----------
    name : str
    hypothesis : tuple of str
        The null hypothesis, with one string for each restriction.
    statistic : float
        χ², or F if there is a `df_denom`.
    df : int
    pvalue : float
    df_denom : int or None
    """

    __test__ = False  # Prevents pytest from collecting the class as a test.

    name: str
    hypothesis: tuple[str, ...]
    statistic: float
    df: int
    pvalue: float
    df_denom: int | None = None

    @classmethod
    def from_statistic(
        cls,
        name: str,
        hypothesis: str | Sequence[str],
        statistic: float,
        df: int,
        df_denom: int | None = None,
    ) -> Self:
        """Compute the p-value from χ², or from F if there is a `df_denom`."""
        labels = (hypothesis,) if isinstance(hypothesis, str) else tuple(hypothesis)
        if df_denom is None:
            pvalue = scipy.special.chdtrc(df, statistic)
        else:
            pvalue = scipy.special.fdtrc(df, df_denom, statistic)
            df_denom = int(df_denom)
        return cls(name, labels, float(statistic), int(df), float(pvalue), df_denom)

    @property
    def distribution(self) -> str:
        """The null distribution: ``"χ²(2)"`` or ``"F(2, 50)"``."""
        if self.df_denom is None:
            return f"χ²({self.df})"
        return f"F({self.df}, {self.df_denom})"

    def __repr__(self) -> str:
        lines = "\n    ".join(self._format_hypothesis())
        return f"{self.name}\nH0: {lines}\n{self._format_statistic()}"

    def _repr_html_(self) -> str:
        lines = "<br>".join(
            f'<code class="tex2jax_ignore mathjax_ignore">{html.escape(line)}</code>'
            for line in self._format_hypothesis()
        )
        return (
            f"<div><strong>{html.escape(self.name)}</strong>"
            '<div style="display:flex;gap:0.5em">'
            f"<span>H<sub>0</sub>:</span><span>{lines}</span></div>"
            f"{html.escape(self._format_statistic())}</div>"
        )

    def _format_hypothesis(self) -> list[str]:
        lines = list(self.hypothesis[:_MAX_DISPLAYED_RESTRICTIONS])
        omitted_count = len(self.hypothesis) - len(lines)
        return [*lines, f"and {omitted_count:,} more"] if omitted_count else lines

    def _format_statistic(self) -> str:
        p_text = "< 1e-300" if self.pvalue < 1e-300 else f"= {self.pvalue:.4g}"
        return f"{self.distribution} = {self.statistic:.6g}, p {p_text}"


class BoundaryTest(Test):
    """A likelihood-ratio test whose hypothesis fixes one parameter at a bound.

    The null distribution is chi-bar-squared: an equally weighted mixture of
    χ²(df − 1) and χ²(df).
    """

    @classmethod
    def from_test(cls, test: Test) -> Self:
        """Replace the χ² p-value of `test` by that of the mixture."""
        statistic, df = test.statistic, test.df
        # χ²(0) is a point mass at zero.
        tail_area = (
            scipy.special.chdtrc(df - 1, statistic) if df > 1 else statistic == 0
        )
        pvalue = float(tail_area + test.pvalue) / 2
        return cls(test.name, test.hypothesis, statistic, df, pvalue)

    @property
    def distribution(self) -> str:
        """The null distribution: ``"½χ²(0) + ½χ²(1)"``."""
        return f"½χ²({self.df - 1}) + ½χ²({self.df})"


def run_wald_test(
    estimates: Floats,
    covariance: Floats,
    hypothesis: Hypothesis,
    df: int | None = None,
    max_rank: int | None = None,
) -> Test:
    """Return the Wald test: χ², or F if the covariance has `df` degrees of freedom.

    `max_rank` bounds the rank of the covariance, as the number of clusters does.
    Estimates that the hypothesis does not involve may be NaN.
    """
    reduced_hypothesis = hypothesis.drop_redundant_rows()
    chi2 = compute_wald_statistic(estimates, covariance, reduced_hypothesis, max_rank)
    rank = len(reduced_hypothesis.matrix)
    statistic = chi2 if df is None else chi2 / rank
    return Test.from_statistic("Wald test", hypothesis.labels, statistic, rank, df)


def compute_wald_statistic(
    estimates: Floats, covariance: Floats, hypothesis: Hypothesis, max_rank: int | None
) -> float:
    """Return (Rb − q)′(RVR′)⁻¹(Rb − q), where the rows of R are independent."""
    is_used, rank = hypothesis.matrix.any(axis=0), len(hypothesis.matrix)
    estimates, covariance = estimates[is_used], covariance[np.ix_(is_used, is_used)]
    if max_rank is not None and rank > max_rank:
        raise UntestableError(
            f"there are {rank} restrictions, but the covariance is singular, with a "
            f"rank of at most {max_rank} (too few clusters or replications). Test "
            "fewer at once.",
            hypothesis.labels,
        )
    if not (np.isfinite(estimates).all() and np.isfinite(covariance).all()):
        reason = "an estimate or a standard error in it is not finite."
        raise UntestableError(reason, hypothesis.labels)
    # Orthonormalise R by QR, since forming RVR′ would square its condition number.
    scales = compute_column_scales(covariance)
    basis, r_factor = np.linalg.qr((hypothesis.matrix[:, is_used] * scales).T)
    null_values = scipy.linalg.solve_triangular(r_factor, hypothesis.values, trans="T")
    correlation = covariance / np.outer(scales, scales)
    eigenvalues, eigenvectors = np.linalg.eigh(basis.T @ correlation @ basis)
    if eigenvalues[0] <= _MIN_EIGENVALUE:
        raise UntestableError(
            "the covariance of the restrictions is singular, or not positive definite. "
            "Test fewer at once.",
            hypothesis.labels,
        )
    residuals = (estimates / scales @ basis - null_values) @ eigenvectors
    return float(residuals**2 @ (1 / eigenvalues))


def compute_wilson_interval(
    successes: Floats, trials: Floats, alpha: float
) -> tuple[Floats, Floats]:
    """Return Wilson's interval: the values that the score test does not reject."""
    z, failures = compute_critical_value(alpha, None), trials - successes
    half_width = z * np.sqrt(successes * failures / trials + z * z / 4)
    numerator = successes + z * z / 2 + half_width
    # The lower root is computed from the product of the roots, to avoid cancellation.
    lower_bound = successes**2 / (trials * numerator)
    return lower_bound, np.where(failures, numerator / (trials + z * z), 1)


def compute_clopper_pearson_interval(
    successes: Floats, trials: Floats, alpha: float
) -> tuple[Floats, Floats]:
    """Return the Clopper–Pearson interval, with coverage of at least ``1 - alpha``."""
    check_alpha(alpha)
    failures = trials - successes
    lower_bound = scipy.special.betaincinv(successes, failures + 1, alpha / 2)
    upper_bound = scipy.special.betainccinv(successes + 1, failures, alpha / 2)
    return np.where(successes, lower_bound, 0), np.where(failures, upper_bound, 1)
