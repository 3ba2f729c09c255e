"""Arrays in pretended device memory. As with CuPy's, they do not mix with NumPy's."""

import ctypes
import operator
from dataclasses import dataclass

import numpy as np

FUNCTIONS = ["abs", "clip", "concatenate", "isfinite", "sort", "zeros", "zeros_like"]
FUNCTIONS += ["copyto", "full_like", "multiply", "rint", "sign", "sqrt", "stack"]


@dataclass
class MemoryPointer:
    ptr: int

    def __add__(self, offset):
        return MemoryPointer(self.ptr + operator.index(offset))

    def copy_from_host_async(self, mem, size, stream):
        stream.copy_later(mem, size, lambda: ctypes.memmove(self.ptr, mem, size))


def _forwarded(name):
    def method(self, *args, **kwargs):
        return self.device.compute(getattr(self.values, name), *args, **kwargs)

    return method


class ndarray:
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, values, device):
        self.values = values
        self.device = device

    shape, dtype, strides, flags, ndim, size, nbytes = (
        property(operator.attrgetter(f"values.{name}"))
        for name in ("shape", "dtype", "strides", "flags", "ndim", "size", "nbytes")
    )

    @property
    def data(self):
        return MemoryPointer(self.values.ctypes.data)

    @property
    def T(self):
        return ndarray(self.values.T, self.device)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        return self.device.compute(getattr(ufunc, method), *args, **kwargs)

    def get(self):
        self.device.gpu.check()
        self.device.gpu.bytes_to_host += self.nbytes
        return self.values.copy()

    def tolist(self):
        return self.get().tolist()

    def __len__(self):
        return len(self.values)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key):
        key = key.values if isinstance(key, ndarray) else key
        return ndarray(np.asarray(self.values[key]), self.device)

    def __setitem__(self, key, value):
        self.device.compute(self.values.__setitem__, key, value)

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()


_ARITHMETIC = ["add", "sub", "mul", "truediv", "pow", "matmul", "and", "or", "lshift", "rshift"]
_OTHER_OPERATORS = ["neg", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne", "bool", "float"]
for _name in (
    *(f"__{form}{name}__" for name in _ARITHMETIC for form in ("", "r", "i")),
    *(f"__{name}__" for name in (*_OTHER_OPERATORS, "int")),
    *("astype", "copy", "reshape", "view", "all", "any", "sum", "min", "max", "item", "fill"),
    *("mean", "diagonal"),
):
    setattr(ndarray, _name, _forwarded(_name))
