"""`fedserve status` and `fedserve dashboard`."""

import json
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
_CLIENT_COLUMNS = ("round", "status", "examples", "weight", "standing")
_METRIC_COLUMNS = ("name", "median", "mean", "worst", "worst_site", "sites", "round")
_MOST_METRICS = 3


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
    parts = ["finished early" if run["stopped_early"] else run["state"]]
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
    elif run["state"] == "running" and run["rounds"] == 0:
        yield f"waiting for {run['clients_per_round']} sites to evaluate the model"
    elif run["state"] == "running":
        yield f"waiting for clients: a round needs {run['min_clients']}"
    if last := run["last_round"]:
        ago = _ago(now, last["rolled_back_at"] or last["closed_at"])
        if last["status"] == "evaluated":
            yield f"the model of round {last['evaluated_round']} was evaluated {ago}"
        else:
            outcome = cell(last["reason"] or last["chosen"])
            yield f"round {last['number']} {last['status']} {ago}: {outcome}"
    yield from (f"from the next round: {change_line(each)}" for each in run["pending_changes"])
    if privacy := run["privacy"]:
        yield _privacy_line(privacy)
    if best := run["best"]:
        score = f"{best['metric'] or 'validation score'} {cell(best['value'])}"
        yield f"best model: round {best['round']}, with {score}"
    if run["validation_score"] is not None:
        yield f"validation score: {cell(run['validation_score'])}"
    if run["estimated_attackers"] is not None:
        yield f"estimated attackers: {run['estimated_attackers']} in the latest round"
    if metrics := run["metrics"][:limit]:
        header = ["METRIC", *(column.replace("_", " ").upper() for column in _METRIC_COLUMNS[1:])]
        yield from (
            "",
            *table(header, ([each[key] for key in _METRIC_COLUMNS] for each in metrics)),
        )
    yield from _site_lines(run, now, limit)


def _privacy_line(privacy: dict[str, Any]) -> str:
    budget = f" of {cell(privacy['limit'])}" if privacy["limit"] else ""
    parts = [
        f"privacy: epsilon {cell(privacy['epsilon'])}{budget} at delta {cell(privacy['delta'])}",
        f"clip {cell(privacy['clip'])}, noise multiplier {cell(privacy['noise_multiplier'])}",
        privacy["sites_spent"] and f"sites with no budget left: {privacy['sites_spent']}",
        privacy["is_out_of_budget"] and "too few are left for a round",
    ]
    return "; ".join(filter(None, parts))


def _site_lines(run: dict[str, Any], now: float, limit: int | None) -> Iterator[str]:
    """Each site's latest round beside what it is doing now."""
    clients, sites = (
        {x[key]: x for x in run[part]}
        for part, key in (("clients", "client_id"), ("sites", "name"))
    )
    amiss = [
        name
        for name, site in sites.items()
        if site["state"] in ("turned-away", "silent") or name not in clients
    ]
    everyone = list(
        dict.fromkeys([*(name for name in clients if clients[name]["incidents"]), *amiss, *clients])
    )
    metrics, rows = [each["name"] for each in run["metrics"][:_MOST_METRICS]], []
    for name in everyone[:limit]:
        client, site = clients.get(name, {}), sites.get(name, {})
        heard = site.get("last_heard") or client.get("last_heard")
        count = client.get("incidents")
        rows.append(
            [
                *(name, site.get("state"), _ago(now, heard) if heard else "never"),
                *map(client.get, _CLIENT_COLUMNS),
                *([site.get("epsilon", client.get("epsilon"))] if run["privacy"] else []),
                *map(client.get("metrics", {}).get, metrics),
                f"{count}, last in round {client['last_incident']}" if count else None,
                "; ".join(dict.fromkeys(filter(None, [client.get("reason"), site.get("note")]))),
            ]
        )
    header = [
        "CLIENT",
        "NOW",
        "HEARD",
        *map(str.upper, _CLIENT_COLUMNS),
        *(["SPENT"] if run["privacy"] else []),
        *metrics,
        "INCIDENTS",
        "REASON",
    ]
    if rows:
        yield from ("", *table(header, rows))
    if more := _more(max(run["client_count"], len(everyone)) - len(rows)):
        yield f"{more.strip()}; `fedserve audit` has them all"


def change_line(change: dict[str, Any]) -> str:
    before, after = (cell(json.dumps(change[key])) for key in ("before", "after"))
    was = "a new setting" if change["before"] is None else f"was {before}"
    return f"{cell(change['key'])} = {after} ({was})"


def _ago(now: float, then: float) -> str:
    return f"{duration(max(0, now - then))} ago"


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
