"""Turns a trained model into an update."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedserve.tensors.layout import Layout
from fedserve.tensors.named import as_numpy, named_tensors
from fedserve.tensors.state import Arrays


def float_difference(model: Any, start: Arrays, layout: Layout) -> NDArray[np.float32]:
    """Trained minus starting weights, flat."""
    tensors = layout.match(named_tensors(model))
    update = np.empty(layout.float_count, np.float32)
    for spec, span in layout.floats:
        trained = as_numpy(tensors[spec.name])
        exact = np.float64 if trained.dtype == np.float64 else np.float32
        with np.errstate(over="ignore", invalid="ignore"):
            # What loading into a narrower dtype rounded away is no part of the training.
            loaded = start[spec.name].astype(trained.dtype, copy=False)
            np.subtract(trained, loaded, out=update[span].reshape(spec.shape), dtype=exact)
    return update


def integer_values(model: Any, layout: Layout) -> NDArray[np.int64]:
    """Integer and bool tensors, flat. They travel as values, not as differences."""
    values = np.empty(layout.integer_count, np.int64)
    if layout.integers:
        tensors = layout.match(named_tensors(model))
        for spec, span in layout.integers:
            values[span] = as_numpy(tensors[spec.name]).reshape(-1)
    return values
