"""Plain text for people and JSON for programs. Neither depends on a terminal."""

import json
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

import typer

from fedserve.names import one_line


def print_json(data: Any) -> None:
    typer.echo(json.dumps(data, indent=2))


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> list[str]:
    """Aligned lines, without the columns that are empty. Text is never read as markup."""
    cells = [[cell(value) for value in row] for row in rows]
    columns = [column for column in zip(header, *cells, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    return [
        "  ".join(text.ljust(width) for text, width in zip(line, widths, strict=True)).rstrip()
        for line in zip(*columns, strict=True)
    ]


def cell(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.4g}" if isinstance(value, float) else one_line(str(value), 1000)


def day(timestamp: float | None) -> str | None:
    return None if timestamp is None else f"{datetime.fromtimestamp(timestamp):%Y-%m-%d}"


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.{int(seconds < 10)}f} s"
