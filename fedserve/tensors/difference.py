"""Turns a trained model into an update."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedserve.errors import UpdateRefused
from fedserve.tensors.arrays import as_numpy, memory_of, real_values, same_arrays
from fedserve.tensors.layout import Layout
from fedserve.tensors.state import Arrays


def float_difference(
    tensors: Mapping[str, Any],
    start: Arrays,
    layout: Layout,
    out: NDArray[np.float32] | None = None,
) -> NDArray[np.float32]:
    """Trained minus starting weights, flat. `out` may be the memory of `start`."""
    matched = layout.match(tensors, layout.exchanged)
    update = np.empty(layout.float_count, np.float32) if out is None else out
    for spec, span in layout.floats:
        tensor = matched[spec.name]
        for alias in spec.aliases:
            twin = tensors.get(alias, tensor)
            if memory_of(twin) != memory_of(tensor) and not same_arrays(twin, tensor):
                raise UpdateRefused(f"{alias!r} is tied to {spec.name!r}, but now differs from it")
        trained = as_numpy(tensor)
        with np.errstate(over="ignore", invalid="ignore"):
            # What loading into a narrower dtype rounded away is no part of the training.
            loaded = real_values(start[spec.name].astype(trained.dtype, copy=False))
            exact = np.float64 if loaded.dtype == np.float64 else np.float32
            change = update[span].reshape(loaded.shape)
            np.subtract(real_values(trained), loaded, out=change, dtype=exact)
    return update


def integer_values(tensors: Mapping[str, Any], layout: Layout) -> NDArray[np.int64]:
    """Integer and bool tensors, flat. They travel as values, not as differences."""
    values = np.empty(layout.integer_count, np.int64)
    if layout.integers:
        matched = layout.match(tensors, [spec for spec, _ in layout.integers])
        for spec, span in layout.integers:
            values[span] = as_numpy(matched[spec.name]).reshape(-1)
    return values
