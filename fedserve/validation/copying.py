"""Copies a model for the server's own use, also where `copy.deepcopy` alone fails or misleads."""

import copy
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

from fedserve.errors import ConfigError
from fedserve.names import error_line
from fedserve.tensors.arrays import is_torch, memory_of
from fedserve.tensors.frameworks import is_torch_module
from fedserve.tensors.nests import leaves, mapped


def private_copy(model: Any) -> Any:
    try:
        if is_torch_module(model):
            return _module_copy(getattr(model, "_orig_mod", model))  # compiling would only cost
        if hasattr(model, "predict_on_batch"):  # Keras's deepcopy knows only registered layers
            twin = sys.modules["keras"].models.clone_model(model)
            if not twin.built:
                twin.build_from_config(model.get_build_config())
            if model.compiled:  # for an `evaluate` that calls Keras's own
                twin.compile_from_config(model.get_compile_config())
            return twin
        return copy.deepcopy(mapped(_detached, model) if isinstance(model, dict | list) else model)
    except Exception as error:
        raise ConfigError(
            f"the server validates on a copy of the task's model, and cannot make one: "
            f"{error_line(error)}. Give the model a `__deepcopy__` (Keras: `get_config`)"
        ) from error


def _detached(_: object, leaf: Any) -> Any:
    return leaf.detach() if is_torch(leaf) and not leaf.is_leaf else leaf


def _module_copy(model: Any) -> Any:
    try:
        twin = _deep_copy(model, {})
    except Exception:  # locks, files and the like are shared
        twin = _deep_copy(model, {id(x): x for x in _attributes(model) if not _can_be_copied(x)})
    originals = {memory_of(parameter) for parameter in model.parameters()}
    for original, parameter in zip(model.parameters(), twin.parameters(), strict=True):
        if memory_of(parameter) in originals:
            raise ValueError("the copy shares its weights with the original")
        parameter.requires_grad_(original.requires_grad)
        vars(parameter).update(vars(original) | vars(parameter))  # Opacus keeps counters there
    return twin


def _attributes(model: Any) -> Iterator[Any]:
    module = sys.modules["torch"].nn.Module
    for part in model.modules():
        yield from (leaf for _, leaf in leaves(vars(part)) if not isinstance(leaf, module))


def _can_be_copied(value: Any) -> bool:
    if is_torch(value) or hasattr(value, "__self__"):  # a method is copied with its module
        return True
    with suppress(Exception):
        copy.deepcopy(value)
        return True
    return False


def _deep_copy(model: Any, memo: dict[int, Any]) -> Any:
    functions: dict[FunctionType, FunctionType] = {}
    for value in _attributes(model):
        # weight_norm and pruning leave results behind, which torch refuses to copy, as it does CSR.
        if is_torch(value) and (not value.is_leaf or value.is_sparse_csr):
            memo[id(value)] = value.detach().clone()
        elif isinstance(value, FunctionType):
            memo[id(value)] = functions[value] = functions.get(value) or _blank_copy(value)
    with sys.modules["torch"].no_grad():  # else a scripted module's copies are no leaves
        twin = copy.deepcopy(model, memo)
    for function, blank in functions.items():
        _point_at_copies(function, blank, memo)
    return twin


def _blank_copy(function: FunctionType) -> FunctionType:
    cells = tuple(CellType() for _ in function.__closure__ or ())
    blank = FunctionType(function.__code__, dict(function.__globals__), None, None, cells)
    vars(blank).update(vars(function))
    return blank


def _point_at_copies(function: FunctionType, blank: FunctionType, memo: dict[int, Any]) -> None:
    """`deepcopy` shares functions, so a hook would go on using the original's weights."""

    def copied(value: Any) -> Any:
        if (owner := getattr(value, "__self__", None)) is not None and id(owner) in memo:
            return copy.deepcopy(value, memo)
        if id(value) in memo:
            return memo[id(value)]
        if isinstance(value, FunctionType) and value.__closure__:
            memo[id(value)] = _blank_copy(value)
            _point_at_copies(value, memo[id(value)], memo)
            return memo[id(value)]
        holds_parts = isinstance(value, list | tuple | dict) and any(
            id(leaf) in memo for _, leaf in leaves(value)
        )
        return mapped(lambda _, leaf: copied(leaf), value) if holds_parts else value

    for cell, new in zip(function.__closure__ or (), blank.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            new.cell_contents = copied(cell.cell_contents)
    blank.__defaults__ = tuple(map(copied, function.__defaults__ or ()))
    blank.__kwdefaults__ = {k: copied(v) for k, v in (function.__kwdefaults__ or {}).items()}
    blank.__globals__.update(
        {name: memo[id(x)] for name, x in function.__globals__.items() if id(x) in memo}
    )
