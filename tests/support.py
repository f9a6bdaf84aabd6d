"""Data sets and R's reference values, for all tests."""

import json
import re
from pathlib import Path

import scipy.linalg  # noqa: F401 (it loads a second BLAS)
from threadpoolctl import get_cached_controller

from mlreg import datasets
from mlreg.datasets import list_datasets, read_dataset

TESTS_DIRECTORY = Path(__file__).parent
ROOT_DIRECTORY = TESTS_DIRECTORY.parent

# JSON has no non-finite numbers, so R writes them as text.
_NONFINITE_LITERALS = {
    '"NA"': "NaN",
    '"NaN"': "NaN",
    '"Inf"': "Infinity",
    '"-Inf"': "-Infinity",
}


def load_dataset(name):
    """Return a data set from tests/data, or a bundled one."""
    directory = TESTS_DIRECTORY / "data"
    return (
        read_dataset(directory, name)
        if name in list_datasets(directory)
        else datasets.load(name)
    )


def load_reference(topic):
    """Return the output of tests/reference/TOPIC.R, with R's NA as NaN."""
    text = (TESTS_DIRECTORY / "reference" / f"{topic}.json").read_text(encoding="utf-8")
    for placeholder, literal in _NONFINITE_LITERALS.items():
        text = text.replace(placeholder, literal)
    return json.loads(text)


def convert_to_patsy_names(r_names, factors, full=()):
    """Convert R's coefficient names to patsy's: ``x:gb`` to ``x:g[T.b]``.

    `factors` holds the factors as the formula writes them: ``["g", "factor(race)"]``.
    Those also in `full` have a column for every level, which patsy names ``g[b]``.
    """

    def convert_component(component):
        factor = max(
            (f for f in factors if component.startswith(f)), key=len, default=None
        )
        if factor is None:
            return re.sub(r"\s*\^\s*", " ** ", component)
        return f"{factor}[{'' if factor in full else 'T.'}{component[len(factor) :]}]"

    return [
        "Intercept"
        if name == "(Intercept)"
        else ":".join(map(convert_component, name.split(":")))
        for name in r_names
    ]


def get_blas_counts():
    """Return the thread counts of the BLAS libraries, as this thread sees them."""
    controller = get_cached_controller().select(user_api="blas")
    return {library.num_threads for library in controller.lib_controllers}
