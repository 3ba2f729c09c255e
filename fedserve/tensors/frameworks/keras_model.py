"""Keras 3 models, on any back end."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedserve.errors import ConfigError
from fedserve.tensors.frameworks.base import Tensors, Trait

# Keras marks statistics and frozen weights alike as not trainable.
_WEIGHTS = ("kernel", "bias", "gamma", "beta", "embeddings")


def read(model: Any) -> Tensors:
    """Named by position, since layers' names depend on how many the process has made before."""
    if not model.weights:
        raise ConfigError("the Keras model has no weights yet; give it an Input, or call `build`")
    return {f"{index}.{variable.name}": variable for index, variable in enumerate(model.weights)}


def write(model: Any, tensors: Tensors, values: Mapping[str, Any]) -> None:
    for key, given in values.items():
        tensors[key].assign(np.array(given, tensors[key].dtype))  # it may keep what it is given


def traits(model: Any, tensors: Tensors) -> dict[str, Trait]:
    return {
        key: Trait(
            "parameter" if variable.trainable else "frozen" if key.endswith(_WEIGHTS) else "buffer"
        )
        for key, variable in tensors.items()
    }
