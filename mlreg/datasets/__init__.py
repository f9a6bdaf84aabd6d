"""Small public data sets: one CSV file each, and a JSON file of factor levels."""

import json
from pathlib import Path

import pandas as pd

from mlreg.errors import check_option

__all__ = ["load"]

DATA_DIRECTORY = Path(__file__).parent


def load(name: str) -> pd.DataFrame:
    """Return a bundled data set, as a new frame on each call.

    Columns are named and coded as in R, and R's factors are Categoricals. The
    ``README.md`` in the same directory gives each set's source, citation and licence.

    Parameters
    ----------
    name : str
        The name of the data set:

        - ``"affairs"``: extramarital affairs, censored at zero (Fair, 1978).
        - ``"bacteria"``: repeated tests on 50 children, clustered by ``ID`` (Leach).
        - ``"birthwt"``: risk factors for low birth weight (Hosmer and Lemeshow, 1989).
        - ``"esoph"``: grouped cases and controls (Breslow and Day, 1980).
        - ``"housing"``: ordered satisfaction, with frequencies (Madsen, 1976).
        - ``"insurance"``: counts of claims, with exposures (Baxter et al., 1980).
        - ``"mroz"``: married women's work, with Wooldridge's names (Mroz, 1987).
        - ``"quine"``: overdispersed days of absence from school (Quine).
        - ``"sex2"``: urinary infections, which ``dia`` separates (Cytel, 2010).
        - ``"veteran"``: lung cancer survival times (Kalbfleisch and Prentice, 1980).
        - ``"warpbreaks"``: counts of breaks in yarn (Tippett, 1950).

    Returns
    -------
    DataFrame

    Examples
    --------
    >>> load("mroz").shape
    (753, 22)
    """
    check_option("name", name, list_datasets(DATA_DIRECTORY))
    return read_dataset(DATA_DIRECTORY, name)


def list_datasets(directory: Path) -> list[str]:
    """Return the names of the data sets in `directory`."""
    return sorted(path.stem for path in directory.glob("*.csv"))


def read_dataset(directory: Path, name: str) -> pd.DataFrame:
    """Read a data set, and restore the factor levels that CSV does not store."""
    factors = json.loads((directory / "factors.json").read_bytes()).get(name, {})
    dtypes = {key: pd.CategoricalDtype(**options) for key, options in factors.items()}
    return pd.read_csv(directory / f"{name}.csv", dtype=dtypes)
