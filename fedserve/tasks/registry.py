"""Builds a task from its name."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from fedserve import plugins
from fedserve.errors import ConfigError
from fedserve.seeding import seeded
from fedserve.tasks.task import Task

BUILT_IN = {
    "fashion-mnist": "fedserve.tasks.fashion_mnist:make_task",
    "fashion-mnist-mini": "fedserve.tasks.fashion_mnist:make_mini_task",
    "cifar10": "fedserve.tasks.cifar10:make_task",
    "femnist": "fedserve.tasks.femnist:make_task",
    "sent140": "fedserve.tasks.sent140:make_task",
    "heart-disease": "fedserve.tasks.heart_disease:make_task",
    "image-sites": "fedserve.tasks.image_sites:make_task",
}


def load_task(name: str, params: Mapping[str, Any] | None = None, seed: int = 0) -> Task:
    """Calls the task's factory with `params`, and with `seed` if it takes one."""
    factory = plugins.load("task", name, BUILT_IN)
    if not callable(factory):
        raise ConfigError(f"task {name!r} must be a function that returns a fedserve.Task")
    arguments = plugins.arguments("task", name, factory, params or {}, {"seed": seed})
    for key, parameter in plugins.parameters(factory).items():
        if key in (params or {}):
            arguments[key] = _converted(name, parameter, arguments[key])
    had_torch = "torch" in sys.modules
    with seeded(seed):
        task = factory(**arguments)
    if not had_torch and "torch" in sys.modules:  # the factory imported it, too late to be seeded
        return load_task(name, params, seed)
    if not isinstance(task, Task):
        raise ConfigError(f"task {name!r} returned {type(task).__name__}, not a fedserve.Task")
    return task


def _converted(name: str, parameter: inspect.Parameter, value: Any) -> Any:
    """The value, checked against the parameter's annotation."""
    if parameter.annotation is parameter.empty or isinstance(parameter.annotation, str):
        return value
    config = ConfigDict(arbitrary_types_allowed=True)
    try:  # Inside a tuple, since pydantic takes no config for a bare dataclass or model.
        return TypeAdapter(tuple[parameter.annotation], config=config).validate_python([value])[0]  # type: ignore[name-defined]
    except ValidationError as error:
        problem = error.errors()[0]["msg"].lower()
        raise ConfigError(f"{name} parameter {parameter.name} = {value!r}: {problem}") from None
