"""Finds a rule, task or attack by built-in name, entry point or import path."""

import sys
from collections.abc import Mapping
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
