"""Size limits for formulas and models."""

from mlreg.errors import FormulaError

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 50
MAX_FACTORS = 8
#: The limit over all linear predictors, at which the information matrix uses 800 MB.
MAX_COEFFICIENTS = 10_000
#: Applies if nonzero columns outnumber rows, since computing the rank takes cubic time.
MAX_WIDE_DESIGN_COLUMNS = 2_000
#: The cost of a fit is quadratic in the number of outcomes.
MAX_OUTCOMES = 100
#: Polynomial and spline bases are dense, so each column uses 8 bytes for each row.
MAX_BASIS_COLUMNS = 1_000
MAX_DEGREE = 100


def check_basis_size(column_count: int, degree: int = 1) -> None:
    """Raise a FormulaError if a polynomial or spline basis would exceed the limits."""
    if degree > MAX_DEGREE:
        raise FormulaError(f"degree is {degree:,}, and the limit is {MAX_DEGREE}")
    if column_count > MAX_BASIS_COLUMNS:
        raise FormulaError(
            f"its basis has {column_count:,} columns, and the limit is "
            f"{MAX_BASIS_COLUMNS:,}"
        )
