import pandas as pd
import pytest

from mlreg import datasets
from mlreg.datasets import DATA_DIRECTORY, list_datasets
from mlreg.errors import MLRegError
from tests.support import TESTS_DIRECTORY, convert_to_patsy_names, load_dataset

# The shapes in R's help pages.
SHAPES = {
    "affairs": (601, 9),
    "bacteria": (220, 6),
    "birthwt": (189, 10),
    "esoph": (88, 5),
    "housing": (72, 5),
    "insurance": (64, 5),
    "mroz": (753, 22),
    "quine": (146, 5),
    "sex2": (239, 7),
    "veteran": (137, 8),
    "warpbreaks": (54, 3),
}


@pytest.mark.parametrize("name", list_datasets(DATA_DIRECTORY))
def test_dataset_is_complete_and_documented(name):
    frame = datasets.load(name)
    assert frame.shape == SHAPES[name]
    missing_counts = frame.isna().sum()
    # Only the 428 women in the labour force have a wage.
    expected = {"wage": 325, "lwage": 325} if name == "mroz" else {}
    assert missing_counts[missing_counts > 0].to_dict() == expected
    assert frame.select_dtypes(exclude=["number", "category"]).columns.empty
    assert f'``"{name}"``' in datasets.load.__doc__


@pytest.mark.parametrize(
    "directory", [DATA_DIRECTORY, TESTS_DIRECTORY / "data"], ids=["bundled", "tests"]
)
def test_readme_credits_each_dataset(directory):
    credits = (directory / "README.md").read_text(encoding="utf-8")
    assert [
        name for name in list_datasets(directory) if f"| `{name}` |" not in credits
    ] == []


def test_factors_preserve_level_order():
    housing = datasets.load("housing")
    assert housing["Sat"].dtype == pd.CategoricalDtype(["Low", "Medium", "High"], True)
    assert list(housing["Cont"].cat.categories) == ["Low", "High"]
    assert not housing["Cont"].cat.ordered


def test_load_returns_an_independent_frame():
    edited = datasets.load("birthwt")
    edited.loc[:, "low"] = 0
    assert load_dataset("birthwt")["low"].sum() == 59


@pytest.mark.parametrize("name", ["Mroz", "mroz.csv", "factors", "", None])
def test_unknown_name_error_lists_the_choices(name):
    with pytest.raises(MLRegError, match=r"'affairs', .*'mroz', .*'warpbreaks'"):
        datasets.load(name)


def test_r_names_convert_to_patsy_names():
    r_names = ["(Intercept)", "I(x^2)", "x:gb", "g2a:factor(k)3", "hlow"]
    assert convert_to_patsy_names(
        r_names, ["g", "g2", "factor(k)", "h"], full=["h"]
    ) == [
        "Intercept",
        "I(x ** 2)",
        "x:g[T.b]",
        "g2[T.a]:factor(k)[T.3]",
        "h[low]",
    ]
