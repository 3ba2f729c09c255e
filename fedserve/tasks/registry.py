"""Builds a task from its name."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from fedserve import plugins
from fedserve.errors import ConfigError, unknown_choice
from fedserve.tasks.seeding import seeded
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
    arguments = _arguments(name, factory, params or {}, seed)
    had_torch = "torch" in sys.modules
    with seeded(seed):
        task = factory(**arguments)
    if not had_torch and "torch" in sys.modules:  # the factory imported it, too late to be seeded
        return load_task(name, params, seed)
    if not isinstance(task, Task):
        raise ConfigError(f"task {name!r} returned {type(task).__name__}, not a fedserve.Task")
    return task


def _arguments(
    name: str, factory: Callable[..., Any], params: Mapping[str, Any], seed: int
) -> dict[str, Any]:
    declared = inspect.signature(factory).parameters.values()
    named = {p.name: p for p in declared if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in declared)
    arguments: dict[str, Any] = {"seed": seed} if "seed" in named else {}
    named.pop("seed", None)
    for key, value in params.items():
        if key in named:
            arguments[key] = _converted(name, named[key], value)
        elif takes_any and key != "seed":
            arguments[key] = value
        else:
            raise unknown_choice(f"{name} parameter", key, named)
    for key, parameter in named.items():
        if parameter.default is parameter.empty and key not in arguments:
            raise ConfigError(f"task {name!r} needs the parameter {key!r}")
    return arguments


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
