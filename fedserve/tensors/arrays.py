"""Single arrays of any library. None is imported that the caller has not imported."""

import sys
from collections.abc import Hashable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")
COMPLEX_PARTS = {"complex64": "float32", "complex128": "float64"}
INTEGER_DTYPES = ("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "int64")


def is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_jax(value: Any) -> bool:
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array)


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (hasattr(value, "dtype") and hasattr(value, "ndim"))


def is_lazy(tensor: Any) -> bool:
    """A lazy layer's tensor, which has no shape until it is loaded or used."""
    return is_torch(tensor) and sys.modules["torch"].nn.parameter.is_lazy(tensor)


def is_sparse(tensor: Any) -> bool:
    return is_torch(tensor) and tensor.layout != sys.modules["torch"].strided


def dtype_name(tensor: Any) -> str:
    return _dtype_names.get(dtype := tensor.dtype) or _dtype_names.setdefault(
        dtype, str(getattr(dtype, "name", dtype)).removeprefix("torch.")
    )


_dtype_names: dict[Any, str] = {}  # NumPy takes microseconds to spell one


def _only_in_ml_dtypes(dtype: str) -> bool:
    return dtype.startswith(("bfloat", "float8"))


def memory_of(tensor: Any) -> Hashable:
    """Equal for two tensors that are one."""
    if is_torch(tensor) and not (is_lazy(tensor) or is_sparse(tensor)) and tensor.data_ptr():
        return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    # What cannot be changed in place is not tied by being the same object, as two zeros may be.
    return id(tensor) if isinstance(tensor, np.ndarray) or is_torch(tensor) else object()


def as_numpy(tensor: Any) -> NDArray[Any]:
    """The tensor's values, sharing its memory where it is on the host."""
    if not is_torch(tensor):
        return np.asarray(tensor)
    tensor = tensor.detach().to_dense() if is_sparse(tensor) else tensor
    if tensor.numel() <= 1:  # sharing would fix its size, and an observer's grows on first use
        tensor = tensor.detach().clone()
    if _only_in_ml_dtypes(name := dtype_name(tensor)):
        bits = getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}")
        return tensor.view(bits).numpy(force=True).view(name)
    return tensor.numpy(force=True)


def as_torch(array: Any) -> Any:
    """Shares the array's memory, if torch can."""
    if is_torch(array):
        return array
    torch = sys.modules["torch"]
    if not (isinstance(array, np.ndarray) and array.flags.carray):
        array = np.array(array, order="C")
    if _only_in_ml_dtypes(name := dtype_name(array)):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, name))
    return torch.from_numpy(array)


def like(tensor: Any, values: Any) -> Any:
    """A copy of `values` in the library, dtype and device of `tensor`."""
    if is_torch(tensor):
        copied = as_torch(values).to(tensor.device, tensor.dtype, copy=True)
        return copied.to_sparse(layout=tensor.layout) if is_sparse(tensor) else copied
    copied = np.array(as_numpy(values), dtype_name(tensor))
    return sys.modules["jax"].device_put(copied, tensor.sharding) if is_jax(tensor) else copied


def overwrite(tensor: Any, values: Any) -> bool:
    """In place. False if the tensor cannot be changed."""
    if is_torch(tensor):
        tensor.detach().copy_(as_torch(values))
    elif isinstance(tensor, np.ndarray) and tensor.flags.writeable:
        tensor[...] = values
    else:
        return False
    return True


def real_values(array: NDArray[Any]) -> NDArray[Any]:
    """A complex array as pairs of real numbers, in a last axis; any other as it is."""
    if array.dtype.kind != "c":
        return array
    return np.ascontiguousarray(array).view(array.real.dtype).reshape(*array.shape, 2)


def same_arrays(first: Any, second: Any) -> bool:
    return np.array_equal(as_numpy(first), as_numpy(second), equal_nan=True)
