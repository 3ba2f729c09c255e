"""Checks the names that people give, and keeps their text text in logs, pages and CSV."""

import re
from collections.abc import Sequence
from typing import Any

from fedserve.errors import ConfigError

MAX_NAME_LENGTH = 128
_NAME = re.compile(r"[^\W_][\w.@-]*")
_FORMULA_START = re.compile(r"""(^|;)(?=[\s"]*[=+@-])""")


def check_name(kind: str, name: str) -> str:
    if not isinstance(name, str):
        raise ConfigError(f"a {kind} is text, not a {type(name).__name__}")
    if len(name.encode()) > MAX_NAME_LENGTH or not _NAME.fullmatch(name):
        raise ConfigError(
            f"{kind} {name[:40]!r} is not allowed: use up to {MAX_NAME_LENGTH} letters, "
            "digits and the marks . _ - @, starting with a letter or digit"
        )
    return name


def parse_device(device: str) -> tuple[str, int | None]:
    """`auto`, `cpu` or `cuda`, and the card's number if one is given."""
    match = re.fullmatch(r"(auto|cpu|cuda)|cuda:([0-9]{1,4})", device.strip().lower())
    if match is None:
        raise ConfigError(f"unknown device {device!r}; valid choices: auto, cpu, cuda, cuda:N")
    return (match[1], None) if match[1] else ("cuda", int(match[2]))


def one_line(text: str, limit: int = 500) -> str:
    """Someone else's text, shortened and with control characters spelt out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:limit])


def error_line(error: BaseException) -> str:
    """An exception from code that is not fedserve's, with its type."""
    return one_line(f"{type(error).__name__}: {error}".removesuffix(": "))


def stated_reason(reason: object) -> str:
    return error_line(reason) if isinstance(reason, BaseException) else one_line(str(reason))


def without_password(text: str) -> str:
    """Of any URI in it."""
    return re.sub(r"(?<=://)([^/:@]*):[^/]*@", r"\1@", text)


def some_of(names: Sequence[str], limit: int = 10) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def csv_cell(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, and may take `;` to start a cell."""
    if not isinstance(value, str):
        return value
    return _FORMULA_START.sub(r"\g<0>'", one_line(value, len(value)))
