"""The specification of a model, from which its linear predictors are built."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mlreg._typing import Floats
from mlreg.compute.design_matrix import DesignMatrix
from mlreg.errors import DataError
from mlreg.formula.design_spec import DesignSpec

#: The key of the main formula. The key of an ancillary formula is the parameter's name.
MAIN_KEY = ""
#: The offset that each role adds. `var_weights` adds it to the log of the dispersion.
_OFFSET_ROLES: dict[str, Callable[[Floats], Floats]] = {
    "offset": lambda offset: offset,
    "exposure": np.log,
    "var_weights": lambda weights: -np.log(weights),
}


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """A model without its rows. It builds designs and offsets from ``Block.columns``.

    Fields without a comment are copied from `ModelFrame` and `ResponseEncoder`.
    """

    title: str  # The name of the model in summaries.
    formula: str | None
    response_name: str
    design_specs: Mapping[str, DesignSpec]
    auxiliary_names: Mapping[str, str | None]
    dropped_count: int
    event: str | None
    outcomes: tuple[Hashable, ...] | None
    predictor_keys: tuple[str, ...]  # A predictor with no design spec is a constant.
    dispersion_key: str | None  # The likelihood's `dispersion` parameter.

    @staticmethod
    def get_column_key(role: str) -> tuple[str, str]:
        """Return the key of an auxiliary column, which no variable can have."""
        return "extra", role

    @cached_property
    def offset_columns(self) -> dict[str, str | None]:
        """The items of `auxiliary_names` that add an offset to a linear predictor."""
        return {r: n for r, n in self.auxiliary_names.items() if r in _OFFSET_ROLES}

    @property
    def mean_offset_columns(self) -> dict[str, str | None]:
        """The items of `offset_columns` that a prediction of the mean requires."""
        return {r: n for r, n in self.offset_columns.items() if r != "var_weights"}

    @property
    def intercept_flags(self) -> list[bool]:
        """Whether each linear predictor is a constant or has an intercept."""
        return [
            spec is None or any(not term.expression_names for term in spec.terms)
            for spec in map(self.design_specs.get, self.predictor_keys)
        ]

    def build_designs(
        self, columns: Mapping[Any, Any], row_count: int
    ) -> tuple[DesignMatrix, ...]:
        """Build the design matrix of each linear predictor."""
        specs = self.design_specs.items()
        designs = {key: spec.build_matrix(columns, row_count) for key, spec in specs}
        return self.arrange_designs(designs, row_count)

    def arrange_designs(
        self, designs: Mapping[str, DesignMatrix], row_count: int
    ) -> tuple[DesignMatrix, ...]:
        """Return each linear predictor's item of `designs`, or a constant design."""
        return tuple(
            designs.get(key) or DesignMatrix.from_constant(row_count)
            for key in self.predictor_keys
        )

    def compute_offsets(
        self, columns: Mapping[Any, Any], row_count: int
    ) -> tuple[Floats | None, ...]:
        """Evaluate the offset of each linear predictor."""
        specs = self.design_specs.items()
        offsets = {key: spec.compute_offset(columns, row_count) for key, spec in specs}
        return self.add_auxiliary_offsets(offsets, columns)

    def add_auxiliary_offsets(
        self, offsets: Mapping[str, Floats | None], columns: Mapping[Any, Any]
    ) -> tuple[Floats | None, ...]:
        """Add the auxiliary offsets in `columns` to the `offsets` of the formulas."""
        total_offsets: dict[str | None, Floats | None] = dict(offsets.items())
        for role in self.offset_columns:
            if (values := columns.get(self.get_column_key(role))) is None:
                continue
            if role != "offset" and (values <= 0).any():
                raise DataError(f"{role} must be positive, not {values.min():g}.")
            key = self.dispersion_key if role == "var_weights" else MAIN_KEY
            total, offset = total_offsets.get(key), _OFFSET_ROLES[role](values)
            total_offsets[key] = offset if total is None else total + offset
        return tuple(total_offsets.get(key) for key in self.predictor_keys)
