"""`fedserve audit`: the record of each round, as JSON or CSV."""

import csv
import json
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import fields
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from fedserve.cli.place import (
    AddressOption,
    CredentialsOption,
    JsonFlag,
    PlaceArgument,
    PlaceOption,
    RunOption,
    connect,
    locate,
)
from fedserve.files import replacing
from fedserve.history import ClientRecord, RoundRecord
from fedserve.names import csv_cell

FORMAT_VERSION = 1
_ROUND_COLUMNS = {
    "round": "number",
    "round_status": "status",
    "round_reason": "reason",
    **{name: name for name in ("opened_at", "closed_at", "rule", "chosen", "model_hash")},
    **{name: name for name in ("validation_score", "estimated_attackers", "alert")},
}
_LAST_COLUMNS = (
    *("withheld", "repaired", "evaluated_round", "metrics", "changes"),
    *("epsilon", "client_epsilon"),
)


class Format(StrEnum):
    JSON = "json"
    CSV = "csv"


def audit(
    where: PlaceArgument = None,
    run: RunOption = None,
    form: Annotated[
        Format | None,
        typer.Option("--format", case_sensitive=False, help="Default: by --out's ending, or json."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A file instead of standard output.")] = None,
    after: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Only later rounds.")] = 0,
    last: Annotated[int | None, typer.Option(min=1, max=2**32 - 1, help="Only so many.")] = None,
    place: PlaceOption = None,
    credentials: CredentialsOption = None,
    address: AddressOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Export who was selected, refused and weighted how in each round. No server need be running.

    Example: fedserve audit --run hearts --out hearts.csv
    """
    as_csv = not as_json and (form or (out and out.suffix.lower()[1:])) == Format.CSV
    write = _write_csv if as_csv else _write_json
    with ExitStack() as stack:
        if credentials:
            server = stack.enter_context(connect(None, credentials, address))
            next(server.history(run or "", last=1), None)  # refuses an ambiguous or unknown run
            name = run or server.status()["runs"][0]["name"]
            records = server.history(name, after, last)
        else:  # which a client-only install cannot do
            from fedserve.store.directory import find_run
            from fedserve.store.reader import RunReader

            folder = find_run(locate(where or place).state_dir, run)
            name, records = folder.name, stack.enter_context(RunReader(folder)).history(after, last)
        if out is None:
            write(sys.stdout, name, records)
            return
        with replacing(out) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            write(file, name, records)


def _write_json(file: TextIO, run: str, records: Iterable[RoundRecord]) -> None:
    """A round to a line, so that months of history need no more memory than one round."""
    file.write(f'{{"version": {FORMAT_VERSION}, "run": {json.dumps(run)}, "rounds": [')
    for position, record in enumerate(records):
        file.write(f"{',' if position else ''}\n{record.to_json()}")
    file.write("\n]}\n")


def _write_csv(file: TextIO, run: str, records: Iterable[RoundRecord]) -> None:
    """A row for each client in each round, and one for a round that had none."""
    client_columns = [
        column.name for column in fields(ClientRecord) if column.name not in _LAST_COLUMNS
    ]
    writer = csv.writer(file)
    writer.writerow(["run", *_ROUND_COLUMNS, *client_columns, *_LAST_COLUMNS])
    for record in records:
        shared = [run, *(_cell(name, getattr(record, name)) for name in _ROUND_COLUMNS.values())]
        repaired = " ".join(map(str, record.repaired_classes))
        for client in list(map(vars, record.clients)) or [{}]:
            own = (_cell(name, client.get(name)) for name in client_columns)
            nested = (
                json.dumps(x, default=vars) if x else None
                for x in (client.get("metrics"), record.changes)
            )
            spent = record.epsilon, client.get("epsilon")
            last = record.withheld, repaired, record.evaluated_round, *nested, *spent
            writer.writerow([*shared, *own, *map(csv_cell, last)])


def _cell(name: str, value: Any) -> Any:
    if name.endswith("_at"):
        return datetime.fromtimestamp(value, UTC).isoformat(timespec="milliseconds")
    return csv_cell(value)
