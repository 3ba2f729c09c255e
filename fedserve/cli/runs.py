"""`fedserve run ...`: changes a running server's runs."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from fedserve.cli.output import duration, print_json, table
from fedserve.cli.place import (
    AddressOption,
    CredentialsOption,
    JsonFlag,
    PlaceOption,
    RunOption,
    connect,
)
from fedserve.cli.status import change_line, headline, status_lines
from fedserve.errors import ConfigError

app = typer.Typer(
    help="Start, steer, pause, resume, stop and inspect runs. The server stays up.\n\n"
    "Example: fedserve run pause hearts",
    no_args_is_help=True,
)

_MOST_METRICS = 4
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


@app.command("set")
def set_settings(
    words: Annotated[list[str], typer.Argument(metavar="[RUN] KEY=VALUE...", show_default=False)],
    run: RunOption = None,
    place: PlaceOption = None,
    credentials: CredentialsOption = None,
    address: AddressOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Change keys of a run's [run] table, from its next round on. It outlives restarts.

    Example: fedserve run set config.learning_rate=0.01 clients_per_round=5
    """
    if run is None and "=" not in words[0] and len(words) > 1:
        run, *words = words
    settings = dict(map(_setting, words))
    with connect(place, credentials, address) as server:
        changes = server.set_settings(run or "", settings)
    if as_json:
        print_json({"version": 1, "changes": changes})
    else:
        lines = [f"from the next round: {change_line(change)}" for change in changes]
        typer.echo("\n".join(lines) or "nothing changes")


def _setting(word: str) -> tuple[str, Any]:
    """The value is read as in Python or TOML, and else is text. `none` unsets a key."""
    import ast
    import tomllib

    key, equals, text = (part.strip() for part in word.partition("="))
    if not (key and equals):
        raise ConfigError(f"a setting is KEY=VALUE, with no space around the =, not {word!r}")
    if text.lower() in ("none", "null"):
        return key, None
    with suppress(ValueError, SyntaxError, TypeError):
        if not isinstance(value := ast.literal_eval(text), tuple):  # 0,01 is no pair
            return key, value
    with suppress(tomllib.TOMLDecodeError):
        return key, tomllib.loads(f"value = {text}")["value"]
    return key, text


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
    medians = {(k, each.round_of(k)): x for each in records for k, x in each.metrics.items()}
    metrics = sorted({name for name, _ in medians})[:_MOST_METRICS]
    rows = [
        (
            *(record.number, record.status, record.chosen),
            record.updates_used,
            *(len(record.clients), record.estimated_attackers, record.validation_score),
            *(medians.get((name, record.number)) for name in metrics),
            *(duration(record.closed_at - record.opened_at), record.alert or record.reason),
        )
        for record in records
    ]
    header = (
        "ROUND",
        "STATUS",
        "RULE",
        "USED",
        "OF",
        "ATTACKERS",
        "SCORE",
        *metrics,
        "OPEN FOR",
        "NOTE",
    )
    lines = [*status_lines(report, None), "", *(f"  {line}" for line in table(header, rows))]
    typer.echo("\n".join(lines).rstrip())
