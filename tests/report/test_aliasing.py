"""Tables and plots mark the coefficients that depend on a dropped column."""

import warnings

import numpy as np
import pytest

import mlreg
from mlreg import Logit, MLRegError, MNLogit, OrderedLogit
from tests.support import load_dataset, load_reference

BIRTHS = load_dataset("birthwt").assign(other=lambda df: 1.0 * (df.race == 3), one=1.0)
DROPPED = "factor(race)[T.3]"


def fit_collinear(model, formula):
    with warnings.catch_warnings(action="ignore", category=mlreg.CollinearityWarning):
        return model.from_formula(formula, BIRTHS).fit()


@pytest.fixture(scope="module", params=["fitted", "loaded"])
def result(request, tmp_path_factory):
    fitted = fit_collinear(Logit, "low ~ age + other + factor(race)")
    if request.param == "fitted":
        return fitted
    fitted.save(path := tmp_path_factory.mktemp("aliasing") / "fit.json")
    return mlreg.load(path)


@pytest.fixture
def pyplot():
    module = pytest.importorskip("matplotlib.pyplot")
    module.switch_backend("Agg")
    yield module
    module.close("all")


def list_marked_rows(summary):
    lines = summary.as_text().splitlines()
    return [line.split()[0] for line in lines if "†" in line[1:]]


def test_marked_rows_match_r_estimability(result):
    is_estimable = load_reference("reporting")["is_estimable"].values()
    expected = list(result.params[~np.array([*is_estimable])].dropna().index)
    ratios = result.odds_ratios()
    for summary in (
        result.summary(),
        ratios.summary(),
        mlreg.compare([result, ratios]),
    ):
        assert list_marked_rows(summary) == expected == ["other"]
        assert any(note.startswith("†") and DROPPED in note for note in summary.notes)


def test_every_format_has_the_mark_and_no_stars(result):
    table = mlreg.compare([result], stars=[0.999], keep="other")
    assert f"{result.params['other']:.3f}†\n" in table.as_text()
    assert r"^{\dagger}" in table.as_latex()
    assert table.as_html().count("†") == table.as_markdown().count("†") == 2
    assert f'"other","† depends_on_dropped","{DROPPED}"' in table.as_csv()
    assert r"other \dag{}" in result.summary().as_latex()
    lines = result.summary().as_csv().splitlines()
    assert next(x for x in lines if x.startswith('"other"')).endswith(f'"{DROPPED}"')
    assert "†" not in mlreg.compare([result], keep="age").as_text()


def test_derived_tables_inherit_the_mark(result):
    ratios = result.odds_ratios()
    assert list_marked_rows(ratios.t_test("other = 1, age = 1").summary()) == ["other"]
    assert list_marked_rows(ratios.contrast("ratio").summary()) == ["other"]
    with pytest.raises(MLRegError, match="not estimable"):
        ratios.wald_test("other = 1")


def test_cut_points_and_every_outcome_are_marked():
    ordered = fit_collinear(OrderedLogit, "race ~ age + one")
    assert list_marked_rows(ordered.summary()) == ["1|2", "2|3"]
    multinomial = fit_collinear(MNLogit, "race ~ age + lwt + I(2 * lwt)")
    assert list_marked_rows(multinomial.summary()) == ["lwt", "lwt"]


def test_forest_plots_mark_the_row(result, pyplot):
    for ax in result.plot_coefficients(), result.odds_ratios().plot_coefficients():
        labels = [label.get_text() for label in ax.get_yticklabels()]
        assert [label for label in labels if "†" in label] == ["other †"]
        assert any(DROPPED in text.get_text() for text in ax.texts)


def test_plots_of_inestimable_effects_raise(pyplot):
    result = fit_collinear(Logit, "low ~ age + other + factor(race) + lwt + I(lwt / 2)")
    for name in "other", "race":
        with pytest.raises(MLRegError, match="not estimable"):
            result.plot_effect(name)
    with pytest.raises(MLRegError, match="not estimable"):
        result.plot_profile("other")
    with pytest.raises(MLRegError, match="every estimate is NaN"):
        result.get_margeff(variables="other").plot_coefficients()
    assert not pyplot.get_fignums()


def test_partly_estimable_effect_counts_the_missing_predictions(pyplot):
    data = BIRTHS[(BIRTHS.race != 2) | (BIRTHS.smoke == 0)]
    with pytest.warns(mlreg.CollinearityWarning):
        result = Logit.from_formula("low ~ factor(race) * smoke", data).fit()
    ax = result.plot_effect("race", by="smoke")
    assert [text.get_text() for text in ax.texts] == [
        "Not estimable: 1 of 6 predictions."
    ]
