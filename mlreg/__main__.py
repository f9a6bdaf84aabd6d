"""``python -m mlreg`` prints logit and probit fits to the bundled Mroz data."""

import io
import sys
from typing import assert_type

from mlreg import Logit, Probit, datasets
from mlreg.results import BinaryResult, LogitResult

FORMULA = "inlf ~ nwifeinc + educ + exper + I(exper**2) + age + kidslt6 + kidsge6"


def main() -> None:
    """Print two models of married women's labour force participation."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A Windows code page may lack the summary's symbols.
        sys.stdout.reconfigure(errors="replace")
    mroz = datasets.load("mroz")
    # mypy fails here if `fit` loses its return type, which code completion requires.
    logit = assert_type(Logit.from_formula(FORMULA, mroz).fit(), LogitResult)
    probit = assert_type(Probit.from_formula(FORMULA, mroz).fit(), BinaryResult)
    print(logit.summary().as_text(), probit.summary().as_text(), sep="\n\n")


if __name__ == "__main__":
    main()
