"""torch Modules. Reading is `state_dict`, and writing has the effect of `load_state_dict`."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from fedserve.errors import ConfigError
from fedserve.names import error_line
from fedserve.tensors.arrays import (
    as_numpy,
    is_array,
    is_lazy,
    is_sparse,
    is_torch,
    like,
    memory_of,
    overwrite,
    same_arrays,
)
from fedserve.tensors.frameworks.base import Tensors, Trait
from fedserve.tensors.nests import leaves

_METHODS = ("state_dict", "load_state_dict", "_save_to_state_dict", "get_extra_state")
_ROUND_TRIP_TOLERANCE = 0.01  # hooks may round to half precision


def read(model: Any) -> Tensors:
    tensors = {}
    for key, entry in model.state_dict().items():
        if is_array(entry):
            tensors[key] = entry
        elif not key.endswith("_extra_state") and any(is_torch(x) for _, x in leaves(entry)):
            raise ConfigError(
                f"{key!r} holds packed tensors, which cannot be federated; "
                "federate the model before it is converted, and convert the export"
            )
    return tensors


def write(model: Any, tensors: Tensors, values: Mapping[str, Any]) -> None:
    try:
        if _loads_by_copying(model) and not any(is_sparse(tensors[key]) for key in values):
            for key, given in values.items():
                overwrite(tensors[key], given)
        else:
            _load_state_dict(model, values)
    except (RuntimeError, TypeError, KeyError) as error:
        raise ConfigError(
            f"the model cannot load its own state_dict, which it must: {error_line(error)}"
        ) from error


def _loads_by_copying(model: Any) -> bool:
    """`load_state_dict` can take time in proportion to modules times tensors."""
    return _is_plain_class(model.__class__) and all(
        _is_plain_class(part.__class__)
        and not (part._state_dict_hooks or part._state_dict_pre_hooks)
        and not (part._load_state_dict_pre_hooks or part._load_state_dict_post_hooks)
        and vars(part).keys().isdisjoint(_METHODS)
        for part in model.modules()
    )


@cache
def _is_plain_class(kind: type) -> bool:
    nn = sys.modules["torch"].nn
    # The norm layers' own loading only serves files from old releases of torch.
    loaders = [
        base._load_from_state_dict for base in (nn.Module, nn.BatchNorm1d, nn.InstanceNorm1d)
    ]
    return getattr(kind, "_load_from_state_dict", None) in loaders and all(
        getattr(kind, name, None) is getattr(nn.Module, name) for name in _METHODS
    )


def _load_state_dict(model: Any, values: Mapping[str, Any]) -> None:
    entries = model.state_dict()
    entries.update({key: like(entries[key], given) for key, given in values.items()})
    usual = sys.modules["torch"].nn.Module.load_state_dict
    # A `state_dict` may leave out what is frozen.
    lenient = {"strict": False} if getattr(model.load_state_dict, "__func__", 0) is usual else {}
    model.load_state_dict(entries, **lenient)
    loaded = model.state_dict()
    for key, given in values.items():
        if not _is_close(as_numpy(loaded[key]), as_numpy(given)):
            raise ConfigError(
                f"{key!r} does not hold the values that `load_state_dict` was given; "
                "the model's `state_dict` and `load_state_dict` must undo each other"
            )


def _is_close(loaded: Any, given: Any) -> bool:
    if loaded.shape != given.shape:
        return False
    with np.errstate(all="ignore"):
        given = given.astype(loaded.dtype, copy=False)
        if np.array_equal(loaded, given):
            return True
        wide = loaded.astype(np.complex128), given.astype(np.complex128)
        return np.allclose(*wide, rtol=_ROUND_TRIP_TOLERANCE, atol=1e-6, equal_nan=True)


def traits(model: Any, tensors: Tensors) -> dict[str, Trait]:
    if not hasattr(model, "named_parameters"):
        return {}
    by_name = {
        name: Trait("buffer", memory_of(x)) for name, x in model.named_buffers("", True, False)
    }
    for name, parameter in model.named_parameters("", True, False):
        role: Any = "parameter" if parameter.requires_grad else "frozen"
        by_name[name] = Trait(role, memory_of(parameter))
    by_memory = {trait.home: trait for trait in by_name.values()}
    known = {key: by_memory.get(memory_of(x)) or by_name.get(key) for key, x in tensors.items()}
    if unknown := [key for key, trait in known.items() if trait is None]:  # copied and renamed
        before = {key: like(tensors[key], tensors[key]) for key in unknown}
        with parameters_replaced(model, lambda parameter: 2 * parameter.detach() + 1):
            after = read(model)
            for key in unknown:
                known[key] = Trait(
                    "buffer" if same_arrays(before[key], after[key]) else "parameter"
                )
    for prefix in _uncalibrated_quantisers(model):
        known |= {key: Trait("frozen") for key in known if key.startswith(prefix)}
    return {key: trait for key, trait in known.items() if trait}


def _uncalibrated_quantisers(model: Any) -> Iterator[str]:
    """Their ranges are empty or infinite until they see data, so there is nothing to step from."""
    for name, part in model.named_modules():
        if hasattr(part, "fake_quant_enabled") and not all(
            buffer.numel() and buffer.isfinite().all() for buffer in part.buffers()
        ):
            yield f"{name}."


@contextmanager
def parameters_replaced(model: Any, values: Callable[[Any], Any]) -> Iterator[None]:
    """Shows what `state_dict` makes of other values, such as gradients, whatever its hooks do."""
    trained = [p for p in model.parameters() if p.requires_grad and not is_lazy(p)]
    originals = [parameter.data for parameter in trained]
    try:
        for parameter in trained:
            parameter.data = values(parameter)
        yield
    finally:
        for parameter, original in zip(trained, originals, strict=True):
            parameter.data = original
