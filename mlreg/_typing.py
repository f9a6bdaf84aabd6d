"""Type aliases that every package shares."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.floating]
type Ints = NDArray[np.intp]
type Bools = NDArray[np.bool_]

#: An array with one value per row, or a scalar that broadcasts over the rows.
type RowValues = Any
type ValuesByName = Mapping[str, RowValues]
type Predictors = Sequence[RowValues]
#: A positional index of rows.
type RowIndexer = slice | Ints
#: A user's table, column or argument, from any library.
type UserInput = Any
