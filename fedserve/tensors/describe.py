"""Works out the layout of the server's model, and refuses tensors that cannot be federated."""

import math
from collections.abc import Hashable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from fedserve.errors import ConfigError
from fedserve.names import error_line
from fedserve.tensors.arrays import (
    COMPLEX_PARTS,
    FLOAT_DTYPES,
    INTEGER_DTYPES,
    as_numpy,
    dtype_name,
    is_lazy,
    is_sparse,
    memory_of,
    real_values,
)
from fedserve.tensors.layout import Layout, Role, TensorSpec
from fedserve.tensors.named import named_tensors, named_traits

# A weights file or a dict does not say which tensors are buffers; these names always are.
_STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_variance")
MAX_SPARSE_VALUES = 1 << 28


def describe(
    model: Any,
    *,
    frozen: Sequence[str] = (),
    buffers: Sequence[str] = (),
    tied: Sequence[Sequence[str]] = (),
    local: Sequence[str] = (),
) -> Layout:
    """`frozen`, `buffers` and `local` (glob patterns) and `tied` override what the model shows."""
    tensors, traits = named_tensors(model), named_traits(model)
    roles: dict[str, Role] = {name: trait.role for name, trait in traits.items()}
    roles |= {name: "buffer" for name in tensors.keys() - roles if name.endswith(_STATISTICS)}
    roles |= dict.fromkeys(_matching("buffers", buffers, tensors), "buffer")
    roles |= dict.fromkeys(_matching("frozen", frozen, tensors), "frozen")
    homes = {name: memory_of(tensor) for name, tensor in tensors.items()}
    homes |= {name: trait.home for name, trait in traits.items() if trait.home}

    specs, kept = [], _matching("local", local, tensors)
    for names in _tied_groups(tensors, homes, tied):
        known = [name for name in names if name in tensors]
        if own := kept.intersection(known):
            if shared := sorted(set(known) - own):
                raise ConfigError(
                    f"local: {min(own)!r} is tied to {shared[0]!r}; list both of them or neither"
                )
            continue
        said = {roles.get(name) for name in known}
        tensor = tensors[known[0]]
        role = _role(known[0], tensor, "frozen" if "frozen" in said else roles.get(known[0]))
        shape = tuple(tensor.shape)
        specs.append(TensorSpec(known[0], shape, dtype_name(tensor), role, tuple(names[1:])))
    layout = Layout(specs, local)
    if layout.float_count == 0:
        raise ConfigError(
            "the model has no floating-point tensor to train" + " but local ones" * bool(local)
        )
    return layout


def _role(name: str, tensor: Any, said: Role | None) -> Role:
    """A tensor that no step could be added to is a constant, unless the model says it trains."""
    _check_form(name, tensor)
    dtype = dtype_name(tensor)
    if said == "frozen":
        return said
    if is_sparse(tensor) or dtype.startswith("float8"):
        if said == "parameter":
            kind = "sparse" if is_sparse(tensor) else dtype
            raise ConfigError(
                f"tensor {name!r} is {kind}, which cannot be trained here; "
                "make it a dense float, or set requires_grad=False"
            )
        return "frozen"
    if dtype in INTEGER_DTYPES:
        return "integer"
    if dtype not in (*FLOAT_DTYPES, *COMPLEX_PARTS):
        raise ConfigError(f"tensor {name!r} is {dtype}; convert it, or list it under `frozen`")
    values = real_values(as_numpy(tensor))
    with np.errstate(invalid="ignore"):
        extremes = np.array([values.min(initial=0), values.max(initial=0)], np.float64)
    if np.isfinite(extremes).all():
        return said or "parameter"
    if said == "parameter" or np.isnan(extremes).any():
        raise ConfigError(
            f"the initial model's {name!r} holds NaN or infinity; use finite values, "
            "or if it is a constant, list it under `frozen`"
        )
    return "frozen"  # a mask


def _check_form(name: str, tensor: Any) -> None:
    if is_lazy(tensor):
        raise ConfigError(
            f"tensor {name!r} belongs to a lazy layer, and has no shape yet; "
            "run one batch through the task's model first"
        )
    if is_sparse(tensor):
        if math.prod(tensor.shape) > MAX_SPARSE_VALUES:
            raise ConfigError(
                f"tensor {name!r} is sparse, and too large to send as a dense one; "
                "register it with persistent=False, so that each site keeps its own"
            )
        return
    try:
        dtype = as_numpy(tensor.reshape(-1)[:1] if hasattr(tensor, "is_cuda") else tensor).dtype
    except (TypeError, RuntimeError, ValueError) as error:
        raise ConfigError(
            f"tensor {name!r} ({dtype_name(tensor)}) is no plain array: {error_line(error)}. "
            "Federate the model before it is quantised or sharded, or leave the tensor out"
        ) from error
    if dtype.kind in "OSUmM" or dtype.fields:
        raise ConfigError(f"tensor {name!r} is {dtype}, not numbers; leave it out of the model")


def _matching(setting: str, patterns: Sequence[str], tensors: dict[str, Any]) -> set[str]:
    names: set[str] = set()
    for pattern in patterns:
        found = [name for name in tensors if fnmatchcase(name, pattern)]
        if not found:
            raise ConfigError(f"{setting}: {pattern!r} matches no tensor of the model")
        names.update(found)
    return names


def _tied_groups(
    tensors: dict[str, Any], homes: Mapping[str, Hashable], tied: Sequence[Sequence[str]]
) -> list[list[str]]:
    """`tied` may add names: a weights file holds a tied tensor under only one of them."""
    homes = dict(homes)
    for names in tied:
        if not (known := [name for name in names if name in tensors]):
            raise ConfigError(f"tied: the model has no tensor {names[0]!r}")
        if len({(tuple(tensors[name].shape), dtype_name(tensors[name])) for name in known}) > 1:
            raise ConfigError(f"tied: {list(names)} differ in shape or dtype")
        homes.update(dict.fromkeys(names, homes[known[0]]))
    groups: dict[object, list[str]] = {}
    for name in sorted(homes, key=lambda name: (name not in tensors, name)):
        groups.setdefault(homes[name], []).append(name)
    return list(groups.values())
