"""Works out the layout of the server's model."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from fedserve.errors import ConfigError
from fedserve.tensors.layout import Layout, Role, TensorSpec
from fedserve.tensors.named import (
    FLOAT_DTYPES,
    INTEGER_DTYPES,
    dtype_name,
    is_torch,
    named_tensors,
)

# A weights file or a dict does not say which tensors are buffers; these names always are.
_STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_variance")


def describe(
    model: Any,
    *,
    frozen: Sequence[str] = (),
    buffers: Sequence[str] = (),
    tied: Sequence[Sequence[str]] = (),
) -> Layout:
    """`frozen` and `buffers` (glob patterns) and `tied` add to what the model itself shows."""
    tensors = named_tensors(model)
    frozen_names = _matching("frozen", frozen, tensors)
    buffer_names = _matching("buffers", buffers, tensors)
    buffer_names |= {name for name in tensors if name.endswith(_STATISTICS)}
    if hasattr(model, "parameters"):
        parameters = {id(parameter) for parameter in model.parameters()}
        for name, tensor in tensors.items():
            if id(tensor) not in parameters:
                buffer_names.add(name)
            elif not tensor.requires_grad:
                frozen_names.add(name)

    specs = []
    for name, *aliases in _tied_groups(tensors, tied):
        dtype = dtype_name(tensors[name])
        if dtype not in FLOAT_DTYPES + INTEGER_DTYPES:
            supported = ", ".join(FLOAT_DTYPES + INTEGER_DTYPES)
            raise ConfigError(f"tensor {name!r} is {dtype}; supported: {supported}")
        role: Role = "parameter"
        if frozen_names.intersection([name, *aliases]):
            role = "frozen"
        elif dtype in INTEGER_DTYPES:
            role = "integer"
        elif name in buffer_names:
            role = "buffer"
        specs.append(TensorSpec(name, tuple(tensors[name].shape), dtype, role, tuple(aliases)))
    layout = Layout(specs)
    if layout.float_count == 0:
        raise ConfigError("the model has no floating-point tensor to train")
    return layout


def _matching(setting: str, patterns: Sequence[str], tensors: dict[str, Any]) -> set[str]:
    names: set[str] = set()
    for pattern in patterns:
        found = [name for name in tensors if fnmatchcase(name, pattern)]
        if not found:
            raise ConfigError(f"{setting}: {pattern!r} matches no tensor of the model")
        names.update(found)
    return names


def _memory(tensor: Any) -> object:
    if is_torch(tensor) and tensor.numel():
        return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    return id(tensor)


def _tied_groups(tensors: dict[str, Any], tied: Sequence[Sequence[str]]) -> list[list[str]]:
    memory = {name: _memory(tensor) for name, tensor in tensors.items()}
    for names in tied:
        if unknown := [name for name in names if name not in tensors]:
            raise ConfigError(f"tied: the model has no tensor {unknown[0]!r}")
        if len({(tuple(tensors[name].shape), dtype_name(tensors[name])) for name in names}) > 1:
            raise ConfigError(f"tied: {list(names)} differ in shape or dtype")
        memory.update(dict.fromkeys(names, memory[names[0]]))
    groups: dict[object, list[str]] = {}
    for name in sorted(tensors):
        groups.setdefault(memory[name], []).append(name)
    return list(groups.values())
