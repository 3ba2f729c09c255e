"""Turns a caller's NumPy, PyTorch or CuPy updates into rows for the kernels, and a result back."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedserve.errors import ConfigError
from fedserve.kernels.base import Backend, UpdateMatrix, Vector
from fedserve.kernels.devices import backend_for, is_on_gpu
from fedserve.kernels.float64 import Float64Backend

_EXPECTED = "updates must be an (n, d) array or a list of n rows of d real numbers"
_HALVES = ("float16", "bfloat16")


def read_updates(updates: Any, threads: int | None) -> tuple[UpdateMatrix, Callable[[Vector], Any]]:
    """The matrix (a view, for the usual types and layouts), and the way back for a result."""
    listed = isinstance(updates, list | tuple)
    if not listed and getattr(updates, "ndim", None) != 2:
        found = f"shape {tuple(updates.shape)}" if hasattr(updates, "shape") else type(updates)
        raise ConfigError(f"{_EXPECTED}, not {found}")
    if len(updates) == 0:
        raise ConfigError("there are no updates to aggregate")
    given = list(map(_real_array, updates if listed else [updates]))
    dtype = _common_type(given)
    wide = isinstance(dtype, np.dtype) and dtype.itemsize >= 8
    homes, arrays = zip(*(_for_kernels(array, wide, threads) for array in given), strict=True)
    backend, rows = homes[0], arrays if listed else arrays[0]
    for index, (home, row) in enumerate(zip(homes, arrays, strict=True) if listed else ()):
        if home.name != backend.name:
            raise ConfigError(f"row {index} is on {home.name} but row 0 is on {backend.name}")
        if row.ndim != 1:
            raise ConfigError(f"{_EXPECTED}; row {index} has shape {row.shape}")
        if len(row) != len(rows[0]):
            raise ConfigError(f"row {index} has {len(row)} values but row 0 has {len(rows[0])}")
    if len(rows[0]) == 0:
        raise ConfigError("the updates hold no values")
    return _matrix(backend, rows, wide), lambda vector: _like(given, dtype, vector, backend)


def _matrix(backend: Backend, rows: Any, wide: bool) -> UpdateMatrix:
    # Imported late: an install for clients has no kernels, but may still import this module.
    from fedserve.kernels.cpu import CpuBackend
    from fedserve.kernels.cpu_converted import ConvertedMatrix, CpuFloat64Backend

    if not isinstance(backend, CpuBackend):
        return (Float64Backend(backend) if wide else backend).matrix(rows)
    if wide:
        return CpuFloat64Backend(backend).matrix(rows)
    rows = list(rows)
    is_plain = all(row.dtype == np.float32 and row.flags.contiguous for row in rows)
    return backend.matrix(rows) if is_plain else ConvertedMatrix(backend, rows)


def _is_tensor(array: Any) -> bool:
    torch = sys.modules.get("torch")  # whoever passes a tensor has imported it
    return torch is not None and isinstance(array, torch.Tensor)


def _real_array(array: Any) -> Any:
    if _is_tensor(array):
        if array.is_complex() or array.is_sparse:
            raise ConfigError(f"{_EXPECTED}, not a complex or sparse tensor")
        return array
    if not is_on_gpu(array):
        if np.ma.is_masked(array):
            raise ConfigError(f"{_EXPECTED}, with none masked")
        try:
            array = np.asarray(array)
        except ValueError as error:
            raise ConfigError(f"{_EXPECTED}: {error}") from error
    if not np.can_cast(array.dtype, np.longdouble):
        raise ConfigError(f"{_EXPECTED}, not {array.dtype}")
    return array


def _common_type(arrays: Sequence[Any]) -> Any:
    """The floating-point type that holds them all. Integers count as float32."""
    types = set(map(_float_type, arrays))
    if len(types) == 1:
        return types.pop()
    return np.dtype(np.float64 if any(kind.itemsize >= 8 for kind in types) else np.float32)


def _float_type(array: Any) -> Any:
    if not _is_tensor(array):
        return np.dtype(np.float32) if array.dtype.kind in "biu" else array.dtype
    if not array.is_floating_point():
        return np.dtype(np.float32)
    name = _type_name(array.dtype)
    return np.dtype(name) if name in ("float16", "float32", "float64") else array.dtype


def _type_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _for_kernels(array: Any, wide: bool, threads: int | None) -> tuple[Backend, Any]:
    """As float64 if `wide`; else as float32, unless `ConvertedMatrix` can read it as it is."""
    backend, adopted = backend_for(array, threads, wide)
    if is_on_gpu(array):
        return backend, adopted
    if not wide and array.dtype.itemsize == 2 and (name := _type_name(array.dtype)) in _HALVES:
        if _is_tensor(array):
            array = array.detach().resolve_neg().view(sys.modules["torch"].int16).numpy(force=True)
        array = array.view(np.float16 if name == "float16" else np.uint16)
        return backend, array if _has_contiguous_rows(array) else array.copy(order="C")
    if _is_tensor(array):
        array = (array.double() if wide else array.float()).numpy(force=True)
    dtype = np.dtype(np.float64 if wide else np.float32)
    if array.dtype == dtype and (_has_contiguous_rows(array) or _is_column_major_float32(array)):
        return backend, array
    return backend, array.astype(dtype, order="C")


def _has_contiguous_rows(array: Any) -> bool:
    return bool(array.strides[-1:] == (array.itemsize,) and array.flags.aligned)


def _is_column_major_float32(array: Any) -> bool:
    is_matrix = array.ndim == 2 and array.flags.aligned
    return bool(is_matrix and array.itemsize == array.strides[0] == 4 and array.strides[1] > 0)


def _like(given: Sequence[Any], dtype: Any, vector: Vector, backend: Backend) -> Any:
    """The vector in the callers' type, and as a tensor if any row was one."""
    from fedserve.kernels.cpu import CpuBackend

    name, tensors = _type_name(dtype), [array for array in given if _is_tensor(array)]
    wanted = getattr(sys.modules["torch"], name) if tensors else dtype
    if name in _HALVES and isinstance(backend, CpuBackend):
        bits = backend.to_halves(backend.from_host(vector), bfloat16=name == "bfloat16").view(
            np.int16
        )
        vector = (backend.to_torch(bits) if tensors else bits).view(wanted)
    elif tensors:
        vector = backend.to_torch(vector)
    return vector.to(tensors[0].device, wanted) if tensors else vector.astype(dtype, copy=False)
