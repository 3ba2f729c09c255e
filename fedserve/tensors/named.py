"""Reads and writes any model's tensors, under the names that they have in a run."""

from collections.abc import Iterable, Mapping
from typing import Any

from fedserve.tensors.frameworks import framework_of
from fedserve.tensors.frameworks.base import Tensors, Trait

_WRAPPERS = ("module.", "_module.")  # DataParallel and its kin; Opacus


def plain_names(keys: Iterable[str]) -> list[str]:
    """Drops what `torch.compile` and wrappers add to every key."""
    names = [f".{key}".replace("._orig_mod.", ".")[1:] for key in keys]
    while names and names[0].startswith(_WRAPPERS):
        prefix = names[0][: names[0].index(".") + 1]
        if not all(name.startswith(prefix) for name in names):
            break
        names = [name.removeprefix(prefix) for name in names]
    return names


def named_tensors(model: Any) -> Tensors:
    tensors = framework_of(model).read(model)
    return dict(zip(plain_names(tensors), tensors.values(), strict=True))


def named_traits(model: Any) -> dict[str, Trait]:
    framework = framework_of(model)
    tensors = framework.read(model)
    traits, names = framework.traits(model, tensors), plain_names(tensors)
    return {name: traits[key] for key, name in zip(tensors, names, strict=True) if key in traits}


def load_into(model: Any, values: Mapping[str, Any]) -> None:
    """Gives the model those of `values` that it has a tensor for."""
    framework = framework_of(model)
    tensors = framework.read(model)
    names = zip(tensors, plain_names(tensors), strict=True)
    framework.write(model, tensors, {key: values[name] for key, name in names if name in values})
