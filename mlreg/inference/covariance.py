"""Covariance estimators: one `CovarianceEstimator` subclass for each ``cov_type``."""

from collections.abc import Mapping
from dataclasses import MISSING, Field, dataclass, field, fields, replace
from functools import cached_property, partial
from itertools import compress
from numbers import Integral
from typing import ClassVar, override

import numpy as np

from mlreg._typing import Bools, Floats
from mlreg.errors import (
    MLRegError,
    check_option,
    format_values,
    raise_requires_local_data,
    suggest_names,
    warn,
)
from mlreg.estimation.problem import InformationType, Problem, evaluate_objective
from mlreg.estimation.solution import Coefficients, Solution
from mlreg.formula.model_frame import ModelFrame
from mlreg.inference import bootstrap, sandwich

#: A variance below this fraction of a reference variance is numerically zero.
_ZERO_VARIANCE_RATIO = 1e-14
#: If a larger fraction of replications fails, the successful ones are a biased sample.
_MAX_FAILURE_RATE = 0.1

#: The estimator of each ``cov_type``. A subclass that sets `cov_type` is registered.
COVARIANCE_ESTIMATORS: dict[str, type[CovarianceEstimator]] = {}

type CovarianceOptions = Mapping[str, object]


@dataclass(frozen=True, eq=False)
class Covariance:
    """The covariance of the working parameters, and the settings that produced it."""

    matrix: Floats  #: NaN for a parameter whose variance `cov_type` can't estimate.
    cov_type: str
    information: str
    small_sample: bool
    df: int | None  #: The degrees of freedom of t and F; None for the normal and χ².
    label: str  #: The covariance's name in a summary.
    notes: tuple[str, ...] = ()  #: The covariance's footnotes in a summary.
    options: CovarianceOptions = field(default_factory=dict)  #: Parsed ``cov_kwds``.
    max_rank: int | None = None  #: At most the cluster or replication count.
    #: A function of the parameters that varies in this direction has no standard error.
    undefined_variance_direction: Floats | None = None

    @property
    def is_model_based(self) -> bool:
        """Whether the matrix is the inverse information. It is false for OPG."""
        return self.cov_type == ModelBasedEstimator.cov_type

    @property
    def is_robust(self) -> bool:
        """Whether the covariance is valid when the likelihood is misspecified."""
        return COVARIANCE_ESTIMATORS[self.cov_type].is_robust

    @property
    def assumes_independence(self) -> bool:
        """Whether the rows are treated as independent."""
        is_hac = COVARIANCE_ESTIMATORS[self.cov_type].allows_autocorrelation
        return not is_hac and self.options.get("groups") is None

    def create_estimator(self, solution: Solution) -> CovarianceEstimator:
        """Return an estimator with the same settings, for a fit to the same rows."""
        return COVARIANCE_ESTIMATORS[self.cov_type](
            solution, self.information, self.small_sample, **self.options
        )

    def compute_reported_matrix(self, coefficients: Coefficients) -> Floats:
        """Return the covariance of the reported parameters."""
        matrix = coefficients.transform_covariance(self.matrix)
        if (direction := self.undefined_variance_direction) is None:
            return matrix
        derivatives = coefficients.basis.to_original(direction)
        is_undefined = has_undefined_variance(derivatives, matrix.diagonal())
        return np.where(is_undefined[:, None] | is_undefined, np.nan, matrix)

    def is_undefined_for(self, gradients: Floats) -> Bools:
        """Return a mask of the rows of `gradients` whose variance is undefined."""
        if (direction := self.undefined_variance_direction) is None:
            return np.zeros(len(gradients), bool)
        variances = np.einsum("ij,ij->i", gradients @ self.matrix, gradients)
        return has_undefined_variance(gradients @ direction, variances)


def has_undefined_variance(derivatives: Floats, variances: Floats) -> Bools:
    """Return a mask of nonzero `derivatives` along `undefined_variance_direction`."""
    return derivatives**2 > _ZERO_VARIANCE_RATIO * variances


def parse_covariance_options(
    cov_type: str,
    cov_kwds: CovarianceOptions | None,
    problem: Problem,
    model_frame: ModelFrame,
) -> CovarianceOptions:
    """Validate `cov_type` and `cov_kwds`, add the defaults, and copy any cluster ids.

    The result is itself valid as `cov_kwds` for any model on the same rows.
    """
    check_option("cov_type", cov_type, COVARIANCE_ESTIMATORS)
    estimator_class = COVARIANCE_ESTIMATORS[cov_type]
    estimator_class.check_problem(problem)
    options = estimator_class.add_default_options({} if cov_kwds is None else cov_kwds)
    return estimator_class.parse_options(options, problem, model_frame)


def compute_covariance(
    solution: Solution,
    cov_type: str,
    information: str,
    small_sample: bool,
    **options: object,
) -> Covariance:
    """Compute a covariance, with `options` from `parse_covariance_options`."""
    check_option("information", information, ("observed", "expected"))
    estimator_class = COVARIANCE_ESTIMATORS[cov_type]
    estimator = estimator_class(solution, information, small_sample, **options)
    return estimator.compute_covariance()


@dataclass(eq=False)
class CovarianceEstimator:
    """An estimator of the covariance of one fit; by default, bread × meat × bread.

    The bread is the inverse information, and the meat is the variance of the total
    score. A subclass sets `cov_type`, declares its ``cov_kwds`` as keyword-only fields,
    and overrides `compute_meat`, or `_estimate_from_bread` if it is not a sandwich.
    """

    cov_type: ClassVar[str]
    is_robust: ClassVar[bool] = True
    supports_penalty: ClassVar[bool] = False
    requires_local_data: ClassVar[bool] = False
    allows_autocorrelation: ClassVar[bool] = False

    solution: Solution
    information: str
    small_sample: bool

    def __init_subclass__(cls) -> None:
        if "cov_type" in vars(cls):
            COVARIANCE_ESTIMATORS[cls.cov_type] = cls

    @classmethod
    def check_problem(cls, problem: Problem) -> None:
        """Raise an error if the estimator is not valid for `problem`."""
        argument = f"cov_type={cls.cov_type!r}"
        if cls.requires_local_data and not problem.rows.is_local:
            raise_requires_local_data(argument)
        if problem.weighting == "sampling" and not cls.is_robust:
            raise MLRegError(
                f"With sampling_weights, {argument} gives invalid standard errors. "
                'Use a robust cov_type: "HC0" to "HC3", "cluster", "HAC" or '
                '"bootstrap".'
            )
        if problem.penalty and not cls.supports_penalty:
            raise MLRegError(
                f"{argument} uses the rows' scores, which misestimate the variance of "
                "Firth's estimate where its penalty matters. Use cov_type="
                '"bootstrap", with groups= for clusters, or fit without a penalty.'
            )

    @classmethod
    def add_default_options(cls, cov_kwds: CovarianceOptions) -> CovarianceOptions:
        """Return every option. Raise an error for an unknown or a missing one."""
        if not isinstance(cov_kwds, Mapping):
            raise MLRegError(
                'cov_kwds must be a mapping such as {"groups": "school"}, not a '
                f"{type(cov_kwds).__name__}."
            )
        option_fields, options = cls._get_option_fields(), {}
        for name in (name for name in cov_kwds if name not in option_fields):
            hint = cls._suggest_option(name)
            raise MLRegError(f"cov_type={cls.cov_type!r} has no option {name!r}.{hint}")
        for name, option in option_fields.items():
            value = cov_kwds.get(name)
            options[name] = option.default if value is None else value
            if options[name] is MISSING:
                example = option.metadata["example"]
                raise MLRegError(
                    f"cov_type={cls.cov_type!r} requires {name}, as in with_cov("
                    f"{cls.cov_type!r}, {name}={example}) or "
                    f'fit(..., cov_kwds={{"{name}": {example}}}).'
                )
        return options

    @classmethod
    def parse_options(
        cls, options: CovarianceOptions, problem: Problem, model_frame: ModelFrame
    ) -> CovarianceOptions:
        """Validate the values in `options`, and convert them to the fields' types."""
        return options

    @classmethod
    def _get_option_fields(cls) -> dict[str, Field[object]]:
        return {option.name: option for option in fields(cls) if option.kw_only}

    @classmethod
    def _suggest_option(cls, name: str) -> str:
        cov_types = [
            repr(cov_type)
            for cov_type, estimator_class in COVARIANCE_ESTIMATORS.items()
            if name in estimator_class._get_option_fields()
        ]
        if cov_types:
            return f" It is an option of cov_type={' or '.join(cov_types)}."
        if name in ("small_sample", "information"):
            return " Pass it directly to fit."
        names = cls._get_option_fields()
        accepted_names = format_values(names) or "none"
        return suggest_names(name, names) or f" Its options are: {accepted_names}."

    @property
    def clusters(self) -> sandwich.Clusters | None:
        """The clusters of the rows that are not separated, if rows are clustered."""
        return None

    @property
    def df(self) -> int:
        """The degrees of freedom of t and F under `small_sample`."""
        return self.solution.original_problem.nobs - self.solution.coefficients.rank

    @property
    def label(self) -> str:
        """The name of the covariance in a summary."""
        return self.cov_type + self._label_suffix

    def compute_covariance(self) -> Covariance:
        """Estimate the covariance of the working parameters."""
        bread = self._compute_bread()
        if self.solution.coefficients.is_at_bound.all():  # A perfect fit.
            return bread
        return replace(self._estimate_from_bread(bread), label=self.label)

    def compute_meat(self, params: Floats) -> Floats:
        """Return the variance of the total score at the working parameters `params`."""
        problem = self.solution.working_problem
        sum_block = partial(sandwich.sum_score_products, problem, params)
        return problem.rows.map_reduce(sum_block)

    @property
    def _label_suffix(self) -> str:
        return ", expected" if self.information == "expected" else ""

    @property
    def _df_correction(self) -> float:
        """The factor n / (n − k), for n observations and k coefficients."""
        problem = self.solution.working_problem
        n, k = problem.nobs, problem.layout.coefficient_count
        return n / (n - k) if n > k else np.nan

    def _compute_bread(self) -> Covariance:
        """Return the inverse information, with the settings of this estimator."""
        solution, problem = self.solution, self.solution.working_problem
        is_observed = self.information == "observed" and not problem.penalty
        if problem.has_closed_form or is_observed:
            matrix: Floats | None = solution.covariance
        else:
            params = solution.point.params
            point = evaluate_objective(problem, params, InformationType.EXPECTED)
            matrix = solution.invert_information(point.information)
        if matrix is None:
            raise MLRegError('The expected information is singular. Use "observed".')
        return Covariance(
            matrix,
            self.cov_type,
            self.information,
            self.small_sample,
            df=self.df if self.small_sample else None,
            label=self.cov_type,
            options={name: getattr(self, name) for name in self._get_option_fields()},
        )

    def _estimate_from_bread(self, bread: Covariance) -> Covariance:
        return self._apply_bread(bread, self.compute_meat(self.solution.point.params))

    def _apply_bread(self, bread: Covariance, meat: Floats) -> Covariance:
        is_free = ~self.solution.coefficients.is_at_bound
        meat = np.where(np.outer(is_free, is_free), meat, 0)
        matrix = bread.matrix @ meat @ bread.matrix
        return replace(bread, matrix=(matrix + matrix.T) / 2)

    def _add_undefined_variance_note(
        self, covariance: Covariance, cause: str, is_affected: Bools | None = None
    ) -> Covariance:
        """Add a note on the `is_affected` estimates (default: NaN variance)."""
        coefficients = self.solution.coefficients
        if is_affected is None:
            variances = covariance.compute_reported_matrix(coefficients).diagonal()
            is_affected = np.isnan(variances) & ~coefficients.is_boundary_estimate
            is_affected &= np.isfinite(coefficients.reported_params)
        affected_names = format_values(
            compress(coefficients.layout.labels, is_affected)
        )
        note = f"There is no standard error for {affected_names}: {cause}"
        if is_affected[: coefficients.layout.coefficient_count].any():
            warn(note)
        return replace(covariance, notes=(*covariance.notes, note))


class ModelBasedEstimator(CovarianceEstimator):
    """The inverse information, times n / (n − k) for β under `small_sample`."""

    cov_type = "nonrobust"
    is_robust = False
    supports_penalty = True

    @override
    def compute_covariance(self) -> Covariance:
        bread = self._compute_bread()
        matrix, nobs = bread.matrix, self.solution.original_problem.nobs
        if self.small_sample:
            k = self.solution.working_problem.layout.coefficient_count
            matrix = matrix.copy()
            matrix[:k, :k] *= nobs / self.df if self.df else np.nan
        return replace(bread, matrix=matrix, label=self.information)


class OuterProductEstimator(CovarianceEstimator):
    """The inverse of the outer product of the scores (BHHH)."""

    cov_type = "opg"
    is_robust = False
    label = "OPG"

    def _estimate_from_bread(self, bread: Covariance) -> Covariance:
        meat = self.compute_meat(self.solution.point.params)
        inverse = self.solution.invert_information(meat)
        # Rounding error can make a singular matrix numerically positive definite.
        max_variances = bread.matrix.diagonal() / _ZERO_VARIANCE_RATIO
        if inverse is None or (inverse.diagonal() > max_variances).any():
            raise MLRegError(
                "The outer product of the scores is singular, as when one row "
                'determines a coefficient. Use cov_type="nonrobust".'
            )
        return replace(bread, matrix=inverse)


class HC0Estimator(CovarianceEstimator):
    """White's sandwich, with meat Σ sᵢsᵢ′ over the rows' scores sᵢ."""

    cov_type = "HC0"


class HC1Estimator(CovarianceEstimator):
    """HC0 times n / (n − k)."""

    cov_type = "HC1"

    @override
    def compute_meat(self, params: Floats) -> Floats:
        return self._df_correction * super().compute_meat(params)


class HC2Estimator(CovarianceEstimator):
    """The sandwich with meat Σ sᵢsᵢ′ / (1 − hᵢ). Score tests use the meat of HC0."""

    cov_type = "HC2"
    leverage_exponent = 1

    def _estimate_from_bread(self, bread: Covariance) -> Covariance:
        meat, direction = sandwich.compute_leverage_adjusted_meat(
            self.solution, self.leverage_exponent, f"cov_type={self.cov_type!r}"
        )
        covariance = self._apply_bread(bread, meat)
        if direction is None:
            return covariance
        return self._add_undefined_variance_note(
            replace(covariance, undefined_variance_direction=direction),
            f"{self.cov_type} divides by zero in a row with a hat value of 1, such as "
            "the only row of a level. Merge that level, or leave out the row.",
        )


class HC3Estimator(HC2Estimator):
    """HC2 with the divisor (1 − hᵢ)²."""

    cov_type = "HC3"
    leverage_exponent = 2


@dataclass(eq=False, kw_only=True)
class _GroupedEstimator(CovarianceEstimator):
    """The base class of the estimators that accept clusters as `groups`."""

    groups: sandwich.Clusters | None = field(metadata={"example": '"school"'})

    @classmethod
    def parse_options(
        cls, options: CovarianceOptions, problem: Problem, model_frame: ModelFrame
    ) -> CovarianceOptions:
        if (groups := options["groups"]) is None:
            return options
        return {**options, "groups": sandwich.Clusters.from_groups(groups, model_frame)}

    @cached_property
    def clusters(self) -> sandwich.Clusters | None:
        return self.groups and self.groups.drop_separated_rows(self.solution)

    @property
    def df(self) -> int:
        return min(self.clusters.counts) - 1 if self.clusters else super().df

    def compute_meat(self, params: Floats) -> Floats:
        if self.clusters is None:
            return super().compute_meat(params)
        problem = self.solution.working_problem
        n = problem.nobs
        factor = self._df_correction * (n - 1) / n if self.small_sample else 1
        return factor * sandwich.compute_cluster_meat(problem, params, self.clusters)

    def _compute_bread(self) -> Covariance:
        bread = super()._compute_bread()
        if (clusters := self.clusters) is None:
            return bread
        if messages := clusters.collect_warnings():
            warn(" ".join(messages))
        return replace(
            bread,
            notes=(f"Standard errors are clustered by {clusters}.", *messages),
            max_rank=clusters.counts[0] - 1 if len(clusters.counts) == 1 else None,
        )

    def _check_variances(self, covariance: Covariance, bread: Covariance) -> Covariance:
        """Replace zero variances by NaN. Add notes on zero and negative variances."""
        matrix, coefficients = covariance.matrix, self.solution.coefficients
        tolerances = _ZERO_VARIANCE_RATIO * bread.matrix.diagonal()
        if (is_zero := np.abs(matrix.diagonal()) < tolerances).any():
            # A working parameter can be a cluster's mean when the original is not.
            basis = coefficients.basis
            variances, model_variances = (
                basis.to_original(basis.to_original(x).T).diagonal()[basis.is_retained]
                for x in (matrix, bread.matrix)
            )
            is_zero &= np.abs(variances) < _ZERO_VARIANCE_RATIO * model_variances
        if is_zero.any():
            matrix = np.where(is_zero[:, None] | is_zero, np.nan, matrix)
            covariance = self._add_undefined_variance_note(
                replace(covariance, matrix=matrix),
                "the clustered variance is zero, since the model fits each cluster's "
                "total exactly. A comparison of groups needs several clusters in each "
                "group.",
            )
        is_negative = coefficients.transform_covariance(matrix).diagonal() < 0
        if not is_negative.any():
            return covariance
        cause = (
            "the multiway variance is negative, as it can be with few clusters. The "
            "other standard errors may be too small."
        )
        return self._add_undefined_variance_note(covariance, cause, is_negative)


class ClusterEstimator(_GroupedEstimator):
    """The one-way or multiway cluster-robust sandwich."""

    cov_type = "cluster"

    def _estimate_from_bread(self, bread: Covariance) -> Covariance:
        return self._check_variances(super()._estimate_from_bread(bread), bread)


@dataclass(eq=False, kw_only=True)
class NeweyWestEstimator(CovarianceEstimator):
    """The sandwich for rows that are autocorrelated up to lag `maxlags`."""

    cov_type = "HAC"
    requires_local_data = True
    allows_autocorrelation = True

    maxlags: int = field(metadata={"example": "4"})

    @classmethod
    @override
    def parse_options(
        cls, options: CovarianceOptions, problem: Problem, model_frame: ModelFrame
    ) -> CovarianceOptions:
        maxlags = _parse_integer("maxlags", options["maxlags"], 0)
        if maxlags >= problem.nobs:
            raise MLRegError(
                f"maxlags must be less than the {problem.nobs:,} rows, not {maxlags:,}."
            )
        return {"maxlags": maxlags}

    @property
    @override
    def label(self) -> str:
        return f"HAC({self.maxlags}){self._label_suffix}"

    @override
    def compute_meat(self, params: Floats) -> Floats:
        return sandwich.compute_newey_west_meat(self.solution, params, self.maxlags)


@dataclass(eq=False, kw_only=True)
class BootstrapEstimator(_GroupedEstimator):
    """The pairs or cluster bootstrap. Score tests use the meat of HC0 or "cluster"."""

    cov_type = "bootstrap"
    label = "bootstrap"
    supports_penalty = True
    requires_local_data = True

    groups: sandwich.Clusters | None = None
    reps: int = 500
    seed: int = 0

    @classmethod
    @override
    def parse_options(
        cls, options: CovarianceOptions, problem: Problem, model_frame: ModelFrame
    ) -> CovarianceOptions:
        if isinstance(seed := options["seed"], np.random.Generator):
            seed = seed.integers(2**63)
        reps = _parse_integer("reps", options["reps"], 2)
        options = {**options, "reps": reps, "seed": _parse_integer("seed", seed, 0)}
        options = super().parse_options(options, problem, model_frame)
        groups = options["groups"]
        if isinstance(groups, sandwich.Clusters) and len(groups.names) > 1:
            raise MLRegError(
                "The bootstrap resamples the clusters of one column, but groups has "
                f"{len(groups.names)} columns. Use "
                'cov_type="cluster".'
            )
        return options

    def _estimate_from_bread(self, bread: Covariance) -> Covariance:
        replicates, failures = bootstrap.run_bootstrap(
            self.solution, self.reps, self.seed, self.clusters
        )
        note = f"The bootstrap has {self.reps:,} replications, from seed {self.seed}."
        if failure_count := failures.total():
            causes = ", ".join(f"{n:,} {cause}" for cause, n in failures.most_common())
            note += f" Of those, {failure_count:,} failed and are left out: {causes}."
        advice = "Merge rare levels."
        if not self.solution.working_problem.penalty:
            alternative = "HC0" if self.groups is None else "cluster"
            advice = f"Merge rare levels, or use cov_type={alternative!r}."
        if len(replicates) < 2:
            raise MLRegError(f"{note} {advice}")
        if failure_count > _MAX_FAILURE_RATE * self.reps:
            warn(f"{note} The rest may understate the variance. {advice}")
        covariance = replace(
            bread,
            matrix=np.atleast_2d(np.cov(replicates.T)),
            notes=(*bread.notes, note),
            max_rank=min(len(replicates) - 1, bread.max_rank or self.reps),
        )
        return self._check_variances(covariance, bread) if self.groups else covariance


def _parse_integer(name: str, value: object, minimum: int) -> int:
    is_boolean = isinstance(value, bool)
    if isinstance(value, Integral) and not is_boolean and int(value) >= minimum:
        return int(value)
    raise MLRegError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
