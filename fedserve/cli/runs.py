"""`fedserve run ...`: changes a running server's runs."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from fedserve.cli.output import duration, print_json, table
from fedserve.cli.place import AddressOption, CredentialsOption, JsonFlag, PlaceOption, connect
from fedserve.cli.status import headline, status_lines
from fedserve.errors import ConfigError

app = typer.Typer(
    help="Start, pause, resume, stop and inspect runs. The server stays up.\n\n"
    "Example: fedserve run pause hearts",
    no_args_is_help=True,
)

Name = Annotated[str, typer.Argument(help="Needed if there are several runs.", show_default=False)]


def _report(runs: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print_json({"version": 1, "runs": runs})
    else:
        typer.echo("\n".join(map(headline, runs)) or "no runs")


@app.command()
def start(
    file: Annotated[Path, typer.Argument(help="A TOML file with a [run] table, as in a config.")],
    name: Annotated[str | None, typer.Option(help="Overrides the table's name.")] = None,
    place: PlaceOption = None,
    credentials: CredentialsOption = None,
    address: AddressOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Start a run, or continue one that was started this way and is over.

    Example: fedserve run start hearts.toml
    """
    from fedserve.config import load_config

    runs = load_config(file).run
    if len(runs) != 1:
        raise ConfigError(f"{file} must hold one [run] table, not {len(runs)}")
    fields = runs[0].model_dump(mode="json", exclude_unset=True)
    with connect(place, credentials, address) as server:
        _report(server.start_run(fields | ({"name": name} if name else {}))["runs"], as_json)


def _setter(state: Literal["running", "paused", "stopped"]) -> Callable[..., None]:
    def set_state(
        name: Name = "",
        place: PlaceOption = None,
        credentials: CredentialsOption = None,
        address: AddressOption = None,
        as_json: JsonFlag = False,
    ) -> None:
        with connect(place, credentials, address) as server:
            _report(server.set_state(name, state)["runs"], as_json)

    return set_state


def _add_setter(verb: str, state: Literal["running", "paused", "stopped"], summary: str) -> None:
    app.command(verb, help=f"{summary}\n\nExample: fedserve run {verb} hearts")(_setter(state))


_add_setter("pause", "paused", "Let the open round complete, and open no other.")
_add_setter(
    "resume", "running", "Continue a paused, stalled or stopped run, or retry a failed one."
)
_add_setter("stop", "stopped", "Abandon the open round, and tell the sites that the run is over.")


@app.command("list")
def list_runs(
    place: PlaceOption = None,
    credentials: CredentialsOption = None,
    address: AddressOption = None,
    as_json: JsonFlag = False,
) -> None:
    """List the runs, one to a line.

    Example: fedserve run list
    """
    with connect(place, credentials, address) as server:
        _report(server.status()["runs"], as_json)


@app.command()
def show(
    name: Name = "",
    last: Annotated[int, typer.Option(min=1, max=10_000, help="How many rounds.")] = 10,
    place: PlaceOption = None,
    credentials: CredentialsOption = None,
    address: AddressOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show one run's status and its latest rounds.

    Example: fedserve run show hearts --last 30
    """
    from dataclasses import asdict

    with connect(place, credentials, address) as server:
        records = list(server.history(name, last=last))
        report = server.status(name)
    if as_json:
        print_json({**report, "rounds": list(map(asdict, records))})
        return
    rows = [
        (
            *(record.number, record.status, record.chosen),
            sum(client.status == "accepted" and not client.reason for client in record.clients),
            *(len(record.clients), record.estimated_attackers, record.validation_score),
            *(duration(record.closed_at - record.opened_at), record.alert or record.reason),
        )
        for record in records
    ]
    header = ("ROUND", "STATUS", "RULE", "USED", "OF", "ATTACKERS", "SCORE", "OPEN FOR", "NOTE")
    lines = [*status_lines(report, None), "", *(f"  {line}" for line in table(header, rows))]
    typer.echo("\n".join(lines).rstrip())
