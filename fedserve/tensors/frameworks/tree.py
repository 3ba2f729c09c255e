"""Dicts and lists of arrays, and nests of them, such as JAX's pytrees."""

from collections.abc import Mapping, MutableMapping
from numbers import Number
from typing import Any

from fedserve.errors import ConfigError
from fedserve.tensors.arrays import is_array, like, overwrite
from fedserve.tensors.frameworks.base import Tensors, Trait
from fedserve.tensors.nests import Path, leaves, opened


def key_of(path: Path) -> str:
    return ".".join(map(str, path))


def read(model: Any) -> Tensors:
    if opened(model) is None:
        raise ConfigError(
            "a model is a torch Module, a Keras or Flax NNX model, or a dict or list of arrays, "
            f"not a {type(model).__name__}"
        )
    tensors: Tensors = {}
    for path, leaf in leaves(model):
        key = key_of(path)
        if "_extra_state." in key:
            continue
        if is_array(leaf):
            if key in tensors:
                raise ConfigError(f"two of the model's entries are both named {key!r}; rename one")
            tensors[key] = leaf
        elif isinstance(leaf, Number) and not key.endswith("_extra_state"):
            raise ConfigError(
                f"model entry {key!r} is a {type(leaf).__name__}, not an array; "
                "wrap it in one, or leave it out of the model"
            )
        elif hasattr(leaf, "state_dict") or hasattr(leaf, "weights"):
            raise ConfigError(
                f"model entry {key!r} is a whole {type(leaf).__name__}; "
                "join several models into one, such as a torch.nn.ModuleDict"
            )
    return tensors


def write(model: Any, tensors: Tensors, values: Mapping[str, Any]) -> None:
    fixed = {key: v for key, v in values.items() if not overwrite(tensors[key], v)}
    if fixed and _replaced(model, fixed, ()) is not model:
        raise ConfigError(
            f"model entry {next(iter(fixed))!r} cannot be changed in place, and neither can a "
            f'{type(model).__name__}; put the model in a dict, as in {{"model": model}}'
        )


def _replaced(nest: Any, values: Mapping[str, Any], path: Path) -> Any:
    """The very same nest, if it can be changed; else a new one."""
    if (node := opened(nest)) is None:
        return like(nest, values[key]) if (key := key_of(path)) in values else nest
    children = {key: _replaced(child, values, (*path, key)) for key, child in node.children.items()}
    changed = {key: child for key, child in children.items() if child is not node.children[key]}
    if changed and not isinstance(nest, MutableMapping | list):
        return node.rebuild(children)
    for key, child in changed.items():
        nest[key] = child
    return nest


def traits(model: Any, tensors: Tensors) -> dict[str, Trait]:
    return {key: Trait("buffer") for key in tensors if "batch_stats" in key.split(".")}  # Flax's
