"""Reads and writes the tensors of a torch Module or a dict, without importing torch."""

import sys
from collections.abc import Mapping, MutableMapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fedserve.errors import ConfigError

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")
INTEGER_DTYPES = ("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "int64")


def is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _plain_names(keys: list[str]) -> list[str]:
    """Drops what `torch.compile` and `DataParallel` add to every key."""
    names = [f".{key}".replace("._orig_mod.", ".")[1:] for key in keys]
    while names and all(name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
    return names


def named_tensors(model: Any) -> dict[str, Any]:
    """The model's own tensors, not copies, by plain name."""
    if hasattr(model, "state_dict"):
        model = model.state_dict(keep_vars=True)
    if not isinstance(model, Mapping):
        raise ConfigError(
            f"a model is a torch Module or a dict of arrays, not a {type(model).__name__}"
        )
    for key, value in model.items():
        if not (isinstance(key, str) and hasattr(value, "shape") and hasattr(value, "dtype")):
            raise ConfigError(f"model entry {key!r} is a {type(value).__name__}, not a named array")
    return dict(zip(_plain_names(list(model)), model.values(), strict=True))


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def as_numpy(tensor: Any) -> NDArray[Any]:
    """The tensor's values, sharing its memory where it is on the host."""
    if not is_torch(tensor):
        return np.asarray(tensor)
    tensor = tensor.detach().cpu()
    if dtype_name(tensor) == "bfloat16":
        return tensor.view(sys.modules["torch"].int16).numpy().view(BFLOAT16)
    return tensor.numpy()


def load_into(model: Any, values: Mapping[str, NDArray[Any]]) -> None:
    """Overwrites, in place, each of the model's tensors that `values` names."""
    for position, (name, tensor) in enumerate(named_tensors(model).items()):
        if name not in values:
            continue
        if is_torch(tensor):
            tensor.detach().copy_(_as_torch(values[name]))
        elif isinstance(tensor, np.ndarray) and tensor.flags.writeable:
            tensor[...] = values[name]
        elif isinstance(model, MutableMapping):
            # Arithmetic on a 0-d array leaves an immutable scalar in the dict.
            model[list(model)[position]] = np.array(values[name], dtype=tensor.dtype)
        else:
            raise ConfigError(f"model entry {name!r} is read-only")


def _as_torch(array: NDArray[Any]) -> Any:
    torch = sys.modules["torch"]
    array = np.require(array, requirements=["ALIGNED", "WRITEABLE"])
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
