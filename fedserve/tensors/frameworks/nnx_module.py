"""Flax NNX modules. Their random streams stay at the site."""

import sys
from collections.abc import Mapping
from typing import Any

from fedserve.tensors.arrays import is_array, like
from fedserve.tensors.frameworks.base import Tensors, Trait
from fedserve.tensors.frameworks.tree import key_of


def _variables(model: Any) -> dict[str, Any]:
    nnx = sys.modules["flax.nnx"]
    return {
        key_of(path): node
        for path, node in nnx.iter_graph(model)
        if isinstance(node, nnx.Variable)
        and not isinstance(node, nnx.RngState)
        and is_array(node.get_value())
    }


def read(model: Any) -> Tensors:
    return {key: variable.get_value() for key, variable in _variables(model).items()}


def write(model: Any, tensors: Tensors, values: Mapping[str, Any]) -> None:
    variables = _variables(model)
    for key, given in values.items():
        variables[key].set_value(like(tensors[key], given))


def traits(model: Any, tensors: Tensors) -> dict[str, Trait]:
    parameter = sys.modules["flax.nnx"].Param
    return {
        key: Trait("parameter" if isinstance(variable, parameter) else "buffer")
        for key, variable in _variables(model).items()
    }
