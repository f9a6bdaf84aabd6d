"""Serialization of likelihoods. A user's code is saved only by its name."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import scipy

from mlreg.errors import MLRegError
from mlreg.formula.schema import AnyOf, MapOf, is_count, is_label, validate_schema
from mlreg.likelihoods.base import SAVED_LIKELIHOODS, SCALES, Likelihood
from mlreg.likelihoods.function import FunctionLikelihood
from mlreg.likelihoods.links import LINKS, DistributionLink, Link, resolve_link

_DISTRIBUTION_SCHEMA = {"distribution": str, "args": [float], "kwds": MapOf(float)}
#: The schema of each type that `Likelihood.saved_keys` may declare.
_ARGUMENT_SCHEMAS: dict[object, object] = {
    float: float,
    int: is_count,
    Sequence[str]: [str],
    Link: AnyOf(set(LINKS), _DISTRIBUTION_SCHEMA),
    Likelihood: dict,
}
_BOUND_SCHEMA = AnyOf(float, None)
_USER_CODE_SCHEMA = {"needs": str, "bounds": [(str, (_BOUND_SCHEMA, _BOUND_SCHEMA))]}
_FUNCTION_SCHEMA = {"kind": str, "start": [(str, float)], **_USER_CODE_SCHEMA}
_CUSTOM_SCHEMA = {
    "kind": {"own"},
    "n_predictors": is_count,
    "ancillary": [(str, set(SCALES))],
    "settings": MapOf(is_label),
    **_USER_CODE_SCHEMA,
}


def write_likelihood(likelihood: Likelihood) -> dict[str, object]:
    """Return JSON data. ``"needs"`` names the user's code that predictions require."""
    if isinstance(likelihood, _PlaceholderLikelihood):
        return dict(likelihood.saved)
    kind, cls = likelihood.saved_name, type(likelihood)
    can_predict = likelihood.has_method("mean")
    bounds = [*likelihood.ancillary_bounds.items()]
    if kind is None or SAVED_LIKELIHOODS.get(kind) is not cls:
        return {
            "kind": "own",
            "needs": cls.__name__ if can_predict else "",
            "n_predictors": likelihood.n_predictors,
            "ancillary": [*likelihood.ancillary.items()],
            "bounds": bounds,
            "settings": _get_scalar_attributes(likelihood),
        }
    if isinstance(likelihood, FunctionLikelihood):
        name = getattr(likelihood.function, "__name__", "")
        required_name = (name if name.isidentifier() else "G") if can_predict else ""
        start = [*likelihood.start.items()]
        return {"kind": kind, "needs": required_name, "start": start, "bounds": bounds}
    values = {key: _write_argument(getattr(likelihood, key)) for key in cls.saved_keys}
    return {"kind": kind} | values


def read_likelihood(saved: Mapping[str, Any], namespace: Mapping) -> Likelihood:
    """Invert `write_likelihood`. Only predictions require the code in `namespace`."""
    if (cls := SAVED_LIKELIHOODS.get(saved.get("kind", ""))) is None:
        validate_schema(saved, _CUSTOM_SCHEMA, "likelihood")
        return _read_custom_likelihood(saved, namespace)
    if issubclass(cls, FunctionLikelihood):
        validate_schema(saved, _FUNCTION_SCHEMA, "likelihood")
        placeholder = partial(_raise_missing_code, name := saved["needs"])
        placeholder.__name__ = name  # type: ignore[attr-defined]
        function = namespace.get(name, placeholder)
        return cls(function, dict(saved["start"]), dict(saved["bounds"]))
    types = cls.saved_keys
    schema = {key: _ARGUMENT_SCHEMAS[types[key]] for key in types}
    validate_schema(saved, {"kind": str} | schema, "likelihood")
    return cls(*(_read_argument(saved[key], types[key], namespace) for key in types))


def format_load_call(names: list[str]) -> str:
    """Return the call of `mlreg.load` that supplies the objects in `names`."""
    items = ", ".join(f"{name!r}: {name}" for name in names)
    return f"mlreg.load(path, namespace={{{items}}})"


def _read_custom_likelihood(saved: Mapping[str, Any], namespace: Mapping) -> Likelihood:
    """Get a user's likelihood from `namespace`, and check it against `saved`."""
    if (name := saved["needs"]) not in namespace:
        return _PlaceholderLikelihood(saved)
    likelihood, entry_label = namespace[name], f"namespace[{name!r}]"
    if isinstance(likelihood, type) and issubclass(likelihood, Likelihood):
        likelihood = likelihood()
    if not isinstance(likelihood, Likelihood):
        raise MLRegError(f"{entry_label} must be a Likelihood, not {likelihood!r}.")
    expected = saved["n_predictors"], dict(saved["ancillary"]), saved["settings"]
    attributes = _get_scalar_attributes(likelihood)
    actual = likelihood.n_predictors, dict(likelihood.ancillary), attributes
    if actual != expected:
        raise MLRegError(
            f"The saved {name} had n_predictors, ancillary and the attributes "
            f"{expected}, but {entry_label} has {actual}. Pass an instance with "
            "the saved values."
        )
    return likelihood


class _PlaceholderLikelihood(Likelihood):
    """The saved attributes of a user's likelihood whose code was not supplied."""

    def __init__(self, saved: Mapping[str, Any]) -> None:
        self.saved, self.n_predictors = saved, saved["n_predictors"]
        self.ancillary = dict(saved["ancillary"])
        self.ancillary_bounds = dict(saved["bounds"])

    def has_method(self, name: str) -> bool:
        return name == "mean" and bool(self.saved["needs"])

    def mean(self, *_: object, **__: object) -> NoReturn:
        _raise_missing_code(self.saved["needs"])


def _raise_missing_code(name: str, /, *_: object, **__: object) -> NoReturn:
    raise MLRegError(f"Predictions require your {name}: {format_load_call([name])}.")


def _get_scalar_attributes(likelihood: Likelihood) -> dict[str, object]:
    """Return the public scalar attributes, on which the mean may depend."""
    return {
        name: value
        for name, value in vars(likelihood).items()
        if isinstance(value, str | int | float) and not name.startswith("_")
    }


def _write_argument(value: object) -> object:
    if isinstance(value, Likelihood):
        return write_likelihood(value)
    if isinstance(value, DistributionLink):
        return _write_distribution(value)
    return value.name if isinstance(value, Link) else value


def _read_argument(saved: Any, value_type: object, namespace: Mapping) -> object:
    if value_type is Likelihood:
        return read_likelihood(saved, namespace)
    if value_type is not Link:
        return saved
    if isinstance(saved, str):
        return LINKS[saved]
    family = getattr(scipy.stats, saved["distribution"])
    if not isinstance(family, scipy.stats.rv_continuous):
        raise ValueError(f"{saved['distribution']!r} is not a distribution")
    return resolve_link(family(*saved["args"], **saved["kwds"]))


def _write_distribution(link: DistributionLink) -> dict[str, object]:
    distribution = link.distribution
    family = getattr(distribution, "dist", distribution)
    name = getattr(family, "name", "")
    if type(getattr(scipy.stats, name, None)) is not type(family):
        raise MLRegError(
            "A link can be saved only if it has a name, or is one of the named "
            "distributions of scipy.stats, such as scipy.stats.t(4)."
        )
    args, kwds = getattr(distribution, "args", ()), getattr(distribution, "kwds", {})
    return {"distribution": name, "args": args, "kwds": kwds}
