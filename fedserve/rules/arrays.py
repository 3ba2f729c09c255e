"""Turns a caller's NumPy, PyTorch or CuPy updates into float32 rows, and a result back."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fedserve.errors import ConfigError
from fedserve.kernels.base import Backend, UpdateMatrix, Vector
from fedserve.kernels.devices import backend_for, is_on_gpu

_EXPECTED = "updates must be an (n, d) array or a list of n rows of d real numbers"


def read_updates(updates: Any, threads: int | None) -> tuple[UpdateMatrix, Callable[[Vector], Any]]:
    """The matrix (a view, if the rows are contiguous float32), and the way back for a result."""
    listed = isinstance(updates, list | tuple)
    if not listed and getattr(updates, "ndim", None) != 2:
        found = f"shape {tuple(updates.shape)}" if hasattr(updates, "shape") else type(updates)
        raise ConfigError(f"{_EXPECTED}, not {found}")
    if len(updates) == 0:
        raise ConfigError("there are no updates to aggregate")
    sample = updates[0] if listed else updates
    if listed:
        backend, first = _float32(sample, threads)
        rows = []
        for index, row in enumerate(updates):
            home, values = _float32(row, threads) if index else (backend, first)
            if home.name != backend.name:
                raise ConfigError(f"row {index} is on {home.name} but row 0 is on {backend.name}")
            rows.append(values)
            if rows[-1].ndim != 1:
                raise ConfigError(f"{_EXPECTED}; row {index} has shape {rows[-1].shape}")
            if len(rows[-1]) != len(rows[0]):
                raise ConfigError(
                    f"row {index} has {len(rows[-1])} values but row 0 has {len(rows[0])}"
                )
    else:
        backend, rows = _float32(updates, threads)
    if len(rows[0]) == 0:
        raise ConfigError("the updates hold no values")
    return backend.matrix(rows), lambda vector: _like(sample, vector, backend)


def _is_tensor(array: Any) -> bool:
    torch = sys.modules.get("torch")  # whoever passes a tensor has imported it
    return torch is not None and isinstance(array, torch.Tensor)


def _float32(array: Any, threads: int | None) -> tuple[Backend, Any]:
    if _is_tensor(array) and (array.is_complex() or array.is_sparse):
        raise ConfigError(f"{_EXPECTED}, not a complex or sparse tensor")
    backend, adopted = backend_for(array, threads)
    return backend, adopted if is_on_gpu(array) else _host_float32(array)


def _host_float32(array: Any) -> Any:
    if _is_tensor(array):
        array = (array if array.element_size() == 8 else array.float()).numpy(force=True)
    if np.ma.is_masked(array):
        raise ConfigError(f"{_EXPECTED}, with none masked")
    try:
        array = np.asarray(array)
    except ValueError as error:
        raise ConfigError(f"{_EXPECTED}: {error}") from error
    if not np.can_cast(array.dtype, np.longdouble):
        raise ConfigError(f"{_EXPECTED}, not {array.dtype}")
    if array.dtype == np.float32 and array.strides[-1:] == (4,) and array.flags.aligned:
        return array
    try:
        with np.errstate(over="raise"):
            return array.astype(np.float32, order="C")
    except FloatingPointError:
        where = (
            f"row {np.nanargmax(np.abs(array)) // array.shape[1]}" if array.ndim == 2 else "a row"
        )
        raise ConfigError(f"{where} holds a value beyond float32's range of ±3.4e38") from None


def _like(sample: Any, vector: Vector, backend: Backend) -> Any:
    """The vector in the caller's library and floating-point type; integers give float32."""
    if _is_tensor(sample):
        tensor = backend.to_torch(vector)
        return tensor.to(sample.device, sample.dtype if sample.is_floating_point() else None)
    dtype = getattr(sample, "dtype", vector.dtype)
    return vector if dtype.kind in "biu" else vector.astype(dtype, copy=False)
