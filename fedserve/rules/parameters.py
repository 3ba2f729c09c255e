"""Checks on the values that users give as a rule's parameters."""

import math
from numbers import Integral, Real

from fedserve.errors import ConfigError


def whole(name: str, value: object, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ConfigError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def number(name: str, value: object, above: float = 0.0, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not above < float(value) < below:
        limit = f" and below {below:g}" if below < math.inf else ""
        raise ConfigError(f"{name} must be a number above {above:g}{limit}, not {value!r}")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{name} must be true or false, not {value!r}")
    return value
