"""Type aliases for the arguments and results of the public functions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

# A state as the user writes it: a tensor, or nested tuples, lists and dicts of tensors.
type State = Tensor | Sequence[State] | Mapping[Any, State]
# The tensors of a state, in the order of its `StateLayout`.
type Leaves = list[Tensor]
# One number. Where it is a tensor, it may require a gradient.
type Scalar = float | Tensor
# A one-dimensional sequence of times.
type Times = Tensor | np.ndarray | Sequence[Scalar]
# One tolerance, one for each entry of the state, or one for each of its tensors.
type Tolerance = Scalar | Sequence[Tolerance] | Mapping[Any, Tolerance]
# A function of a time and a state, such as f(t, y).
type StateFunction = Callable[..., State]
