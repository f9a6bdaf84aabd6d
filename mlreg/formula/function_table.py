"""The built-in names of a formula, and the properties of its functions."""

import functools
from collections.abc import Callable, Mapping

import numpy as np
import patsy

from mlreg._typing import Floats
from mlreg.formula import functions
from mlreg.formula.transforms import TRANSFORMS


def _wrap_ufunc(ufunc: np.ufunc) -> Callable[[functions.Value], Floats]:
    """Restrict `ufunc` to one argument, since a second would be its output array."""
    return lambda x: ufunc(functions.require_floats(x))


_UFUNC_NAMES = "log2 log10 log1p exp expm1 sqrt abs sin cos tan tanh floor trunc sign"

#: The functions that a formula can call. A dot in R's name is an underscore here.
FUNCTIONS: Mapping[str, object] = {
    **{name: _wrap_ufunc(getattr(np, name)) for name in _UFUNC_NAMES.split()},
    "log": functions.compute_log,
    "ceiling": _wrap_ufunc(np.ceil),
    "asin": _wrap_ufunc(np.arcsin),
    "asinh": _wrap_ufunc(np.arcsinh),
    "round": functions.round_to_digits,
    "pmin": functions.create_row_reducer(np.minimum, np.fmin),
    "pmax": functions.create_row_reducer(np.maximum, np.fmax),
    "I": lambda x: x,
    "offset": functions.require_floats,
    "c": functions.concatenate_values,
    "seq": functions.create_sequence,
    "cbind": functions.stack_columns,
    "ifelse": functions.ifelse,
    "is_na": functions.is_na,
    "as_numeric": functions.as_numeric,
    "as_integer": lambda x: np.trunc(functions.as_numeric(x)),
    "as_character": functions.as_character,
    "C": functions.declare_factor,
    "interaction": functions.cross_factors,
    "ContrastMatrix": patsy.ContrastMatrix,
    **TRANSFORMS,
}

#: The names that a formula can use without calling them.
CONSTANTS: Mapping[str, object] = {
    "np": np,
    "numpy": np,
    "pi": np.pi,
    "Inf": np.inf,
    "NA": np.nan,
    "T": True,
    "F": False,
    "Treatment": patsy.Treatment,
    "Sum": patsy.Sum,
    "Poly": patsy.Poly,
    "Helmert": patsy.Helmert,
    "Diff": patsy.Diff,
    "contr_treatment": functions.create_treatment_contrast,
    "contr_sum": functools.partial(functions.RContrast, patsy.Sum()),
    "contr_poly": functools.partial(functions.RContrast, patsy.Poly()),
    "contr_helmert": functools.partial(functions.RContrast, patsy.Helmert()),
}

#: The functions that convert their direct arguments to factors, even numeric ones.
FACTOR_FUNCTIONS = {"C", "factor", "as_factor", "ordered", "relevel", "interaction"}
_COMPARISON_METHODS = "eq", "ne", "lt", "le", "gt", "ge"
#: The functions and methods that are piecewise constant or discontinuous.
STEP_FUNCTIONS = FACTOR_FUNCTIONS | {
    *("cut", "floor", "ceil", "ceiling", "trunc", "round", "around", "rint", "fix"),
    *("sign", "heaviside", "digitize", "searchsorted", "mod", "floor_divide", "map"),
    *("as_integer", "as_character", "astype", "isin", "between", "equal", "not_equal"),
    *("greater", "greater_equal", "less", "less_equal", *_COMPARISON_METHODS),
}
#: The formula functions that are row-wise in all arguments, not only in the first.
MULTICOLUMN_FUNCTIONS = {"ifelse", "pmin", "pmax", "cbind", "interaction"}
#: The Series methods and NumPy functions that are row-wise in all arguments.
MULTICOLUMN_METHODS = {"mask", "between", "where", "clip"}
#: The row-wise Series attributes and NumPy functions, other than ufuncs.
ROWWISE_METHODS = MULTICOLUMN_METHODS | {
    *("isna", "isnull", "notna", "notnull", "fillna", "abs", "astype", "str", "dt"),
    *("round", "isin", *_COMPARISON_METHODS),
}

_PRECOMPUTE_HINT = "Compute it as a column of the data"
_HINTS = {
    "lag lead l f L diff d cumsum cummax cummin rollmean shift": (
        f"It depends on the order of the rows. {_PRECOMPUTE_HINT}, as with "
        "data.groupby('id')['x'].shift(), .diff() or .cumsum()."
    ),
    "rank ave ntile n length rev sort order table tapply unique": (
        f"It depends on other rows. {_PRECOMPUTE_HINT}."
    ),
    "strata": (
        "Conditional likelihoods are not supported. A dummy for each stratum is no "
        "substitute: with few rows in each, it biases a binary model's odds ratios."
    ),
    "Surv tt frailty": "Survival models are not supported.",
    "Error": "Random effects are not supported.",
    "cluster": "Pass fit(cov_type='cluster', cov_kwds={'groups': 'id'}) instead.",
    "weights": "Pass freq_weights=, sampling_weights= or var_weights= instead.",
    "s ti t2 lo pspline ridge": (
        "Penalised smooths are not supported. For a regression spline, use ns(x, df)."
    ),
    "rcs nsk": "Use ns(x, knots=..., Boundary.knots=...) for a natural cubic spline.",
    "pol polym": "Use poly(x, degree).",
    "lsp": "Use bs(x, knots=..., degree=1).",
    "i fe": "Use factor(x), or factor(x):z for an interaction.",
    "if_else fifelse case_when recode switch": "Use ifelse(test, yes, no).",
    "coalesce replace_na addNA": "Use ifelse(is.na(x), replacement, x).",
    "complete_cases": "Use !is.na(x).",
    "paste paste0": "Use interaction(a, b) to cross factors.",
    "droplevels": "Unused levels are always dropped, so use the factor itself.",
    "reorder fct_relevel fct_reorder": "Use relevel(g, ref) or factor(g, levels=...).",
    "cut2 findInterval": "Use cut(x, breaks).",
    "as_logical": "Use a comparison, such as x != 0.",
    "as_double": "Use as.numeric(x).",
    "as_ordered": "Use ordered(x).",
    "between": "Use (x >= low) & (x <= high).",
    "xor": "Use a != b.",
    "logit qlogis": "Use log(p / (1 - p)).",
    "plogis expit": "Use 1 / (1 + exp(-x)).",
    "acos": "Use np.arccos(x).",
    "atan": "Use np.arctan(x).",
    "sinh": "Use np.sinh(x).",
    "cosh": "Use np.cosh(x).",
    "is_finite": "Use np.isfinite(x).",
    "grepl nchar substr tolower toupper": "Use a text method, such as g.str.len().",
    "year month as_Date difftime": "Use a datetime column's methods, as in t.dt.year.",
}
#: The error hint for each unsupported R function, with underscores for dots.
UNSUPPORTED_FUNCTIONS = {
    name: hint for names, hint in _HINTS.items() for name in names.split()
}


def resolve_name(name: str, is_called: bool, namespace: functions.Scope) -> object:
    """Look up `name` among the user's objects, then among the built-in ones."""
    if name in namespace and (not is_called or callable(namespace[name])):
        return namespace[name]
    return CONSTANTS[name] if name in CONSTANTS else FUNCTIONS[name]
