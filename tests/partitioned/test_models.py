"""Fits on a Dask DataFrame match those of the same rows in memory."""

import pickle

import numpy as np
import pandas as pd
import pytest

import mlreg
from mlreg import LinearML, Logit, SeparationError, SeparationWarning
from mlreg.estimation import separation
from tests.partitioned.support import (
    TABLE,
    assert_close,
    assert_same_fit,
    dd,
    fit_on_both_backends,
    split_table,
)

pytestmark = pytest.mark.usefixtures("synchronous_scheduler")


class Logistic(mlreg.Likelihood):
    def loglike(self, y, eta):
        return y * eta - np.logaddexp(0, eta)


MODELS = [
    (mlreg.Bernoulli, "y ~ g", {}),
    (LinearML, "level ~ x * g", {"var_weights": "w"}),
    (LinearML, "level ~ x", {"ancillary": {"sigma2": "~ z"}}),
    (Logit, "answer ~ x + g + offset(z / 9)", {"freq_weights": "repeats"}),
    (Logit, "successes ~ x", {"trials": "trials", "subset": "z > 1.5 and g != 'd'"}),
    (Logit, "cbind(successes, trials - successes) ~ x", {}),
    (Logit, "y ~ x + g", {"fit": {"penalty": "firth"}}),
    (mlreg.Probit, "y ~ x + z", {"sampling_weights": "w"}),
    (mlreg.BinaryChoice, "y ~ x", {"link": "cloglog", "offset": "w"}),
    (mlreg.Poisson, "count ~ x + g", {"exposure": "w"}),
    (mlreg.NegativeBinomial, "count ~ x + g", {}),
    (mlreg.Tobit, "hours ~ x + g", {}),
    (mlreg.MNLogit, "g ~ x + z", {}),
    (mlreg.OrderedLogit, "grade ~ x + g", {}),
    (mlreg.OrderedProbit, "grade ~ x", {}),
]


@pytest.mark.parametrize(("model", "formula", "options"), MODELS)
def test_fit_matches_in_memory(model, formula, options):
    assert_same_fit(*fit_on_both_backends(model, formula, **options))


@pytest.mark.parametrize(("model", "formula", "options"), MODELS)
def test_null_model_matches_when_all_rows_are_selected(model, formula, options):
    table = TABLE.dropna()
    actual, expected = fit_on_both_backends(
        model, formula, table, data=split_table(table, [0.5]), **options
    )
    assert_close(actual.llnull, expected.llnull)


@pytest.mark.parametrize(("model", "formula", "options"), MODELS)
def test_block_builder_is_picklable(model, formula, options):
    options = {name: value for name, value in options.items() if name != "fit"}
    built = model.from_formula(formula, split_table(TABLE, [0.5]), **options)
    rows, examples = built._problem.rows, built._model_frame.get_examples()
    builder = pickle.loads(pickle.dumps(rows._loader._builder))
    assert_close(builder(examples).prototype.y, rows.prototype.y)


@pytest.mark.parametrize("fractions", [(), (0, 0.002, 1), np.linspace(0.1, 0.9, 10)])
def test_fit_is_independent_of_partitioning(fractions):
    table = TABLE.sort_values("y").assign(y=lambda t: t.y + 1)
    assert_same_fit(
        *fit_on_both_backends(
            Logit, "y ~ x + g", table, data=split_table(table, fractions), event=2
        )
    )


def test_fit_is_independent_of_block_size(small_blocks):
    assert_same_fit(*fit_on_both_backends(LinearML, "level ~ x + g"))


@pytest.mark.parametrize(
    ("terms", "options"),
    [
        ("ns(x, 3) + scale(z) + cut(w, 3) + factor(k)", {}),
        ("bs(z, df=5) + I(x > median(x))", {"freq_weights": "repeats"}),
        ("poly(year, 2) + cr(z, df=3, constraints='center')", {"subset": "k > 0"}),
        ("relevel(g, 'c') + I(z / max(z)) + scale(center(w) ** 2)", {}),
        ("interaction(g, k) + I(g == 'a'):z", {}),
        ("C(g, Sum) * z + cut(w, quantile(w), include.lowest=TRUE)", {}),
    ],
)
def test_transforms_are_fitted_on_all_partitions(terms, options):
    assert_same_fit(
        *fit_on_both_backends(LinearML, f"scale(level) ~ {terms}", **options)
    )


def test_unknown_and_declared_categories_match_in_memory():
    table = TABLE.assign(g=TABLE.g.astype("category"))
    data = split_table(TABLE).astype({"g": "category"})
    assert not data.g.cat.known
    assert_same_fit(
        *fit_on_both_backends(LinearML, "level ~ g + as.numeric(g):x", table, data=data)
    )
    table = TABLE.assign(g=pd.Categorical(TABLE.g, ["d", "z", "a", "c", "B"], True))
    assert_same_fit(
        *fit_on_both_backends(LinearML, "level ~ factor(g) + I(g > 'a'):x", table)
    )


def test_summary_matches_in_memory():
    actual, expected = fit_on_both_backends(Logit, "y ~ x + g")
    assert str(actual.summary()) == str(expected.summary())


def test_collinear_columns_are_dropped_and_ill_conditioned_retained():
    formula = "level ~ x + I(2 * x) + year + I(year^2) + I(year^3)"
    with pytest.warns(mlreg.CollinearityWarning):
        actual, expected = fit_on_both_backends(LinearML, formula)
    assert_close(actual.params, expected.params)
    assert_close(actual.bse, expected.bse)


def test_separated_rows_are_excluded():
    table = TABLE.assign(y=TABLE.y.where(TABLE.g != "c", 1), firm=TABLE.firm // 2)
    table.loc[table.g == "c", "firm"] += 15
    fit = {"cov_type": "cluster", "cov_kwds": {"groups": "firm"}}
    with pytest.warns(SeparationWarning) as raised:
        actual, expected = fit_on_both_backends(Logit, "y ~ x + g", table, fit)
    assert len({str(warning.message) for warning in raised}) == 1
    assert actual.params["g[T.c]"] == np.inf
    assert_same_fit(actual, expected)


def test_complete_separation_error_names_column():
    with pytest.raises(SeparationError, match="predicted perfectly by 'level'"):
        Logit.from_formula("y ~ z + level", split_table(TABLE, [0.5])).fit()


def test_custom_likelihood_matches_in_memory():
    actual, expected = fit_on_both_backends(
        mlreg.MLModel, "y ~ x", likelihood=Logistic()
    )
    assert_close(actual.params, expected.params)


def test_separation_check_raises_above_entry_limit(monkeypatch):
    monkeypatch.setattr(separation, "_MAX_CONSTRAINT_ENTRIES", 100)
    with pytest.raises(SeparationError, match="more than 100 entries"):
        Logit.from_formula("y ~ z + level", split_table(TABLE, [0.5])).fit()


def test_row_values_are_lazy_series():
    actual, expected = fit_on_both_backends(Logit, "y ~ x + g")
    for name in "fittedvalues", "resid_dev":
        lazy = getattr(actual, name)
        assert isinstance(lazy, dd.Series)
        pd.testing.assert_series_equal(lazy.compute(), getattr(expected, name))
    for result in actual, expected:
        lazy = result.predict(split_table(TABLE))
        assert isinstance(lazy, dd.Series)
        pd.testing.assert_series_equal(lazy.compute(), expected.predict(TABLE))


def test_categorical_predictions_are_lazy_frame():
    actual, expected = fit_on_both_backends(mlreg.OrderedLogit, "grade ~ z")
    for lazy in actual.predict(), actual.predict(split_table(TABLE)):
        pd.testing.assert_frame_equal(lazy.compute(), expected.predict())
