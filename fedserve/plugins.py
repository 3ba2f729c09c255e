"""Finds a rule, task or attack by name, entry point or import path, and checks its parameters."""

import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from fedserve.errors import ConfigError, unknown_choice


def installed(kind: str, built_in: Mapping[str, str]) -> dict[str, str]:
    """Name -> import path, for the built-ins and the `fedserve.<kind>s` entry points."""
    found = {point.name: point.value for point in entry_points(group=f"fedserve.{kind}s")}
    return {**found, **built_in}


def load(kind: str, name: str, built_in: Mapping[str, str]) -> Any:
    """The object called `name`, which may be `package.module:attribute`."""
    if name in built_in:
        return resolve_name(built_in[name])
    if ":" not in name:
        choices = installed(kind, built_in)
        if name not in choices:
            raise unknown_choice(kind, name, choices)
        name = choices[name]
    elif str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # console scripts, unlike `python`, leave it out
    try:
        return resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"cannot load {kind} {name!r}: {error}") from error


_class_signature = cache(inspect.signature)  # `aggregate` builds a rule in every call


def parameters(factory: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return (_class_signature if isinstance(factory, type) else inspect.signature)(
        factory
    ).parameters


def arguments(
    kind: str,
    name: str,
    factory: Callable[..., Any],
    given: Mapping[str, Any],
    supplied: Mapping[str, Any],
    also_valid: Collection[str] = (),
) -> dict[str, Any]:
    """The user's `given` parameters, checked, and those of `supplied` that `factory` names."""
    declared = parameters(factory).values()
    named = {p.name: p for p in declared if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in declared)
    for key in given:
        if key in supplied or not (takes_any or key in named):
            valid = (named.keys() - supplied.keys()) | set(also_valid)
            raise unknown_choice(f"{name} parameter", key, valid)
    chosen = {**given, **{key: value for key, value in supplied.items() if key in named}}
    for key, parameter in named.items():
        if parameter.default is parameter.empty and key not in chosen:
            raise ConfigError(f"{kind} {name!r} needs the parameter {key!r}")
    return chosen
