"""Turns a trained model into an update."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedserve.errors import UpdateRefused
from fedserve.tensors.arrays import as_numpy, memory_of, real_values, same_arrays
from fedserve.tensors.layout import Layout
from fedserve.tensors.state import Arrays

WINDOW = 1 << 16
"""Values to work on at a time, so that temporaries stay small and in the cache."""

Windows = Iterator[tuple[int, NDArray[np.float32]]]
"""A flat vector's pieces of `WINDOW` values, each after its place. The next may overwrite one."""


def windows_of(vector: NDArray[np.float32]) -> Windows:
    return ((first, vector[first : first + WINDOW]) for first in range(0, len(vector), WINDOW))


def difference_windows(tensors: Mapping[str, Any], start: Arrays, layout: Layout) -> Windows:
    """Trained minus starting weights. What a window covers of `start` is not read again."""
    matched = layout.match(tensors, layout.exchanged)
    window = np.empty(min(WINDOW, layout.float_count), np.float32)
    for spec, span in layout.floats:
        tensor = matched[spec.name]
        for alias in spec.aliases:
            twin = tensors.get(alias, tensor)
            if memory_of(twin) != memory_of(tensor) and not same_arrays(twin, tensor):
                raise UpdateRefused(f"{alias!r} is tied to {spec.name!r}, but now differs from it")
        trained, loaded = (real_values(x).reshape(-1) for x in (as_numpy(tensor), start[spec.name]))
        exact, done = np.float64 if trained.dtype == np.float64 else np.float32, span.start
        while done < span.stop:
            filled = done % WINDOW
            count = min(span.stop - done, WINDOW - filled)
            own = slice(done - span.start, done - span.start + count)
            with np.errstate(over="ignore", invalid="ignore"):
                # What loading into a narrower dtype rounded away is no part of the training.
                before = loaded[own].astype(trained.dtype, copy=False)
                np.subtract(trained[own], before, out=window[filled : filled + count], dtype=exact)
            done += count
            if done % WINDOW == 0 or done == layout.float_count:
                yield done - count - filled, window[: filled + count]


def float_difference(
    tensors: Mapping[str, Any], start: Arrays, layout: Layout
) -> NDArray[np.float32]:
    update = np.empty(layout.float_count, np.float32)
    for first, window in difference_windows(tensors, start, layout):
        update[first : first + len(window)] = window
    return update


def integer_values(tensors: Mapping[str, Any], layout: Layout) -> NDArray[np.int64]:
    """Integer and bool tensors, flat. They travel as values, not as differences."""
    values = np.empty(layout.integer_count, np.int64)
    if layout.integers:
        matched = layout.match(tensors, [spec for spec, _ in layout.integers])
        for spec, span in layout.integers:
            values[span] = as_numpy(matched[spec.name]).reshape(-1)
    return values
