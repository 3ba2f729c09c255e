"""Finds out, by trying, how a model takes a batch's inputs."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from fedserve.errors import ConfigError, DeviceError, device_errors
from fedserve.names import error_line, some_of
from fedserve.tensors.arrays import as_numpy, as_torch, is_array
from fedserve.tensors.frameworks import is_torch_module
from fedserve.tensors.nests import mapped
from fedserve.validation.batches import each_tensor

log = logging.getLogger("fedserve")

Call = Callable[[Any], Any]
"""Inputs -> the model's own outputs."""


def find_call(model: Any, inputs: Any) -> Call:
    errors = []
    for call in _ways(model, inputs):
        try:
            with device_errors():
                call(inputs)
            return call
        except DeviceError:
            raise
        except Exception as error:
            errors.append(error)
    # A TypeError mostly says that the way was wrong, and any other that it was the right one.
    cause = next((error for error in errors if not isinstance(error, TypeError)), errors[0])
    raise ConfigError(
        f"the task's model fails on its validation inputs: {error_line(cause)}. It is called as "
        "model(inputs), model(*inputs) or model(**inputs); for anything else, set `evaluate`"
    ) from cause


def argument_names(model: Any) -> set[str]:
    """Of the forward pass, or of those inside it if it only hands its keywords on."""
    for part in model.modules() if is_torch_module(model) else [model]:
        try:
            parameters = inspect.signature(getattr(part, "forward", part)).parameters.values()
        except (TypeError, ValueError):
            break
        if named := {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}:
            return named
    return set()


def _ways(model: Any, inputs: Any) -> Iterator[Call]:
    if hasattr(model, "predict_on_batch"):  # Keras, which sorts out its inputs itself
        yield _through_numpy(model.predict_on_batch)
        return
    run = model if is_torch_module(model) else _through_numpy(model)
    if isinstance(inputs, Mapping):
        yield lambda inputs: run(**inputs)
        if wanted := argument_names(model) & inputs.keys():  # a data set has further columns
            if unused := sorted(map(str, inputs.keys() - wanted)):
                log.info("the model has no argument for the validation data's %s", some_of(unused))
            yield lambda inputs: run(**{name: inputs[name] for name in wanted})
        yield run
        if len(tensors := [name for name in inputs if is_array(inputs[name])]) == 1:
            yield lambda inputs: run(inputs[tensors[0]])
    elif isinstance(inputs, list | tuple):
        yield run
        yield lambda inputs: run(*inputs)
    else:
        yield run


def _through_numpy(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        outputs = function(*each_tensor(as_numpy, arguments), **each_tensor(as_numpy, options))
        return mapped(lambda _, x: as_torch(np.array(x)) if is_array(x) else x, outputs)

    return call
