"""What the rule that looks for backdoors and the code that runs the model say to each other."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fedserve.kernels.base import Floats, Indices, Vector

Triggers: TypeAlias = NDArray[np.float32]
"""One change to a classifier's inputs, or several as rows."""

COMPARED = 10
"""Classes that a search for triggers measures each class against."""

Weighted: TypeAlias = tuple[Vector, Floats]
"""A model, and a weight for each class's score."""


class Aims(NamedTuple):
    """For each of several triggers, its class and its limits."""

    targets: Indices
    sums: Floats
    """Of its absolute values."""
    lengths: Floats
