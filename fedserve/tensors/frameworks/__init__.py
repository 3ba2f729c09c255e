"""One module for each kind of model. None imports a library that the model has not imported."""

import sys
from typing import Any

from fedserve.tensors.frameworks import keras_model, nnx_module, torch_module, tree
from fedserve.tensors.frameworks.base import Framework


def framework_of(model: Any) -> Framework:
    if _is_a(model, "keras", "Layer"):  # first, as on torch it is a Module too
        return keras_model
    if _is_a(model, "flax.nnx", "Module"):
        return nnx_module
    return torch_module if hasattr(model, "state_dict") else tree


def is_torch_module(model: Any) -> bool:
    return framework_of(model) is torch_module and _is_a(model, "torch.nn", "Module")


def is_tree(model: Any) -> bool:
    return framework_of(model) is tree


def is_positional(model: Any) -> bool:
    """Whether its tensors are known by their order, and not by names that others share."""
    return isinstance(model, list | tuple) or framework_of(model) is keras_model


def _is_a(model: Any, module: str, name: str) -> bool:
    return isinstance(model, getattr(sys.modules.get(module), name, ()))
