"""`fedserve status` and `fedserve dashboard`."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer

from fedserve.cli.output import cell, day, duration, print_json, table
from fedserve.cli.place import (
    AddressOption,
    CredentialsOption,
    JsonFlag,
    PlaceArgument,
    PlaceOption,
    connect,
)

_BRIEF = 20
_CLIENT_COLUMNS = ("client_id", "round", "status", "examples", "weight", "standing", "reason")


def status(
    where: PlaceArgument = None,
    run: Annotated[str, typer.Option("--run", help="Only this run, with more clients.")] = "",
    place: PlaceOption = None,
    credentials: CredentialsOption = None,
    address: AddressOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what each run is doing. Says who is awaited, and how each client was weighted and why.

    Example: fedserve status
    """
    with connect(where or place, credentials, address) as server:
        report = server.status(run)
    if as_json:
        print_json(report)
    else:
        typer.echo("\n".join(status_lines(report, None if run else _BRIEF)))


def dashboard(
    where: PlaceArgument = None,
    place: PlaceOption = None,
    credentials: CredentialsOption = None,
    address: AddressOption = None,
) -> None:
    """Print a link that lets you into the dashboard. It allows only reading.

    Example: fedserve dashboard
    """
    with connect(where or place, credentials, address) as server:
        typer.echo(server.dashboard_link())


def status_lines(report: dict[str, Any], limit: int | None) -> Iterator[str]:
    server = report["server"]
    facts = [
        f"TLS until {day(server['certificate_expires'])}" if server["tls"] else "plaintext",
        "enrolled sites only" if server["enrolled_only"] else "any client on its machine",
        f"up {duration(report['time'] - server['started_at'])}",
    ]
    yield f"server {server['address']}: {', '.join(facts)}"
    if server["http"]:
        way_in = "; `fedserve dashboard` lets you in" if server["enrolled_only"] else ""
        yield f"dashboard {server['http']}{way_in}"
    if not report["runs"]:
        yield "no runs; `fedserve run start FILE` starts one"
    for run in report["runs"]:
        yield ""
        yield headline(run)
        yield from (f"  {line}".rstrip() for line in _details(run, report["time"], limit))


def headline(run: dict[str, Any]) -> str:
    parts = [run["state"]]
    if run["committed"] is not None:
        goal = f" of {run['rounds']}" if run["rounds"] else ""
        parts += [f"{run['committed']}{goal} rounds committed", f"rule {run['rule']}"]
        parts.append(f"{run['connected']} connected")
    return f"run {run['name']}: {', '.join(parts)}"


def _details(run: dict[str, Any], now: float, limit: int | None) -> Iterator[str]:
    if run["error"]:
        yield f"ERROR: {cell(run['error'])}"
    if alert := run["alert"]:
        yield f"ALERT in round {alert['round']}: {cell(alert['text'])}"
    for backdoor in run["backdoors"]:
        yield from _backdoor_lines(backdoor, limit)
    if (current := run["open_round"]) and current["phase"] == "collecting":
        names = current["awaited"][:limit]
        awaited = ", ".join(names) + _more(current["awaited_count"] - len(names))
        left = duration(current["seconds_left"])
        yield f"round {current['number']} is open for {left} more, awaiting {awaited or 'nobody'}"
    elif current:
        yield f"round {current['number']} is being aggregated"
    elif run["state"] == "running":
        yield f"waiting for clients: a round needs {run['min_clients']}"
    if last := run["last_round"]:
        ago = duration(max(0, now - last["closed_at"]))
        outcome = cell(last["reason"] or last["chosen"])
        yield f"round {last['number']} {last['status']} {ago} ago: {outcome}"
    if run["validation_score"] is not None:
        yield f"validation score: {cell(run['validation_score'])}"
    if run["estimated_attackers"] is not None:
        yield f"estimated attackers: {run['estimated_attackers']} in the latest round"
    if clients := run["clients"][:limit]:
        yield ""
        header = [column.removesuffix("_id").upper() for column in _CLIENT_COLUMNS]
        yield from table(header, ([client[key] for key in _CLIENT_COLUMNS] for client in clients))
        if more := _more(run["client_count"] - len(clients)):
            yield f"{more.strip()}; `fedserve audit` has them all"


def _backdoor_lines(backdoor: dict[str, Any], limit: int | None) -> Iterator[str]:
    repair = backdoor["repaired_in"]
    yield (
        f"BACKDOOR to class {backdoor['target']}: found in round {backdoor['found_in']}, "
        f"no sign of it in round {backdoor['last_clean_round']}, "
        + ("not repaired" if repair is None else f"last repaired in round {repair}")
    )
    if names := backdoor["blamed"][:limit]:
        yield f"  taught by {', '.join(names)}{_more(backdoor['blamed_count'] - len(names))}"


def _more(count: int) -> str:
    return f" and {count} more" if count else ""
