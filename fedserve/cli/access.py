"""Commands that decide who gets in. They work whether or not the server is running."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from fedserve.cli.output import day, print_json, table
from fedserve.cli.place import (
    AddressOption,
    CredentialsOption,
    JsonFlag,
    Place,
    PlaceArgument,
    PlaceOption,
    connect,
    locate,
)
from fedserve.errors import ConfigError, FedserveError, StateError

Runs = Annotated[
    list[str] | None, typer.Option("--run", help="A run that the site may join; repeat for more.")
]
AllRuns = Annotated[bool, typer.Option("--all-runs", help="Every run, now and in future.")]
Examples = Annotated[
    int | None,
    typer.Option(min=1, max=10**12, help="How many examples it holds; caps what it can claim."),
]


def certify(
    hosts: Annotated[
        list[str] | None,
        typer.Argument(help="DNS names or IP addresses that sites dial; the first goes in files."),
    ] = None,
    place: PlaceOption = None,
) -> None:
    """Turn TLS on: make a CA, once, and a server certificate. Run it again to renew or rename.

    Example: fedserve certify fl.example.org
    """
    from fedserve.access import certificates
    from fedserve.wire.addresses import split_address

    where = locate(place)
    first_time = not certificates.certificate_path(where.state_dir).exists()
    if not hosts:
        current = certificates.load_certificate(where.state_dir)
        hosts = current.hosts if current else [split_address(where.listen)[0]]
    issued = certificates.certify(where.state_dir, hosts)
    typer.echo(f"certified {', '.join(issued.hosts)} until {issued.expires.date()}")
    for host in issued.hosts:
        if "_" in host:
            typer.echo(f"Java clients cannot dial {host}, for its _; give them a name without one")
    if first_time:
        typer.echo(f"the server of {where.state_dir} uses TLS from its next start")


def enrol(
    names: Annotated[list[str], typer.Argument(help="Each gets a file NAME.json to hand over.")],
    runs: Runs = None,
    all_runs: AllRuns = False,
    examples: Examples = None,
    operator: Annotated[bool, typer.Option("--operator", help="Not sites, but operators.")] = False,
    out: Annotated[Path, typer.Option(help="The folder for the files.")] = Path(),
    address: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="What sites dial, if behind a proxy or NAT."),
    ] = None,
    place: PlaceOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Let sites in. Writes the one credentials file that each needs.

    Example: fedserve enrol site-a site-b --run hearts --examples 300
    """
    from fedserve.access import enrolment
    from fedserve.access.certificates import load_certificate

    if operator and (runs or all_runs or examples):
        raise ConfigError("an operator controls every run; leave out --run and --examples")
    where = locate(place)
    scope = None if operator else _scope(runs, all_runs, where)
    address = address or enrolment.public_address(where.listen, load_certificate(where.state_dir))
    files = enrolment.enrol(
        where.state_dir,
        names,
        address,
        out,
        runs=scope,
        examples=examples,
        role="operator" if operator else "site",
    )
    _tell_server(where)
    if as_json:
        written = dict(zip(names, map(str, files), strict=True))
        print_json({"version": 1, "address": address, "runs": scope, "files": written})
        return
    for name, file in zip(names, files, strict=True):
        typer.echo(f"enrolled {name} for {_runs_text(scope)} at {address}: hand over {file}")


def _scope(runs: list[str] | None, all_runs: bool, where: Place) -> list[str] | None:
    from fedserve.store.directory import run_names

    if runs and all_runs:
        raise ConfigError("give either --run or --all-runs")
    if runs or all_runs:
        return runs or None
    configured = where.config.run if where.config else []
    known = {*run_names(where.state_dir), *(run.name for run in configured)}
    if len(known) != 1:
        hint = f"the runs are {', '.join(sorted(known))}" if known else "no run is known yet"
        raise ConfigError(f"say where the site belongs, with --run NAME or --all-runs; {hint}")
    return list(known)


def _runs_text(runs: list[str] | None) -> str:
    return "all runs" if runs is None else f"run{'s' * (len(runs) > 1)} {', '.join(runs)}"


def _tell_server(where: Place) -> None:
    """Any call makes a running server act on the change before this command returns."""
    with suppress(FedserveError), connect(where.state_dir, None, None) as server:
        server.status()


def amend(
    name: Annotated[str, typer.Argument(help="An enrolled site.")],
    runs: Runs = None,
    all_runs: AllRuns = False,
    examples: Examples = None,
    place: PlaceOption = None,
) -> None:
    """Replace a site's runs or its size. It keeps its credentials file.

    Example: fedserve amend site-a --run hearts --run lungs
    """
    from fedserve.access import enrolment

    where = locate(place)
    changes: dict[str, Any] = {"examples": examples} if examples else {}
    if runs or all_runs:
        changes["runs"] = _scope(runs, all_runs, where)
    if not changes:
        raise ConfigError("say what to change, with --run, --all-runs or --examples")
    site = enrolment.amend(where.state_dir, name, **changes)
    _tell_server(where)
    size = f" with {site.examples} examples" if site.examples else ""
    typer.echo(f"{name} is enrolled for {_runs_text(site.runs)}{size}")


def revoke(
    name: Annotated[str, typer.Argument(help="An enrolled site or operator.")],
    place: PlaceOption = None,
    credentials: CredentialsOption = None,
    address: AddressOption = None,
) -> None:
    """Shut a site out at once. Its calls are cut and its update in the open round is discarded.

    Example: fedserve revoke site-b
    """
    from fedserve.access import enrolment

    if credentials:
        with connect(None, credentials, address) as server:
            server.revoke(name)
    else:
        where = locate(place)
        enrolment.revoke(where.state_dir, name)
        _tell_server(where)
    typer.echo(f"revoked {name}")


def sites(
    where: PlaceArgument = None, place: PlaceOption = None, as_json: JsonFlag = False
) -> None:
    """List the enrolled sites and operators.

    Example: fedserve sites --json
    """
    from fedserve.access.members import read_members

    if not (state_dir := locate(where or place).state_dir).is_dir():
        raise StateError(f"{state_dir} does not exist; is it the server's state_dir?")
    members = sorted(read_members(state_dir).values(), key=lambda m: (m.role, m.name))
    if as_json:
        public = [{k: v for k, v in vars(m).items() if k != "token_hash"} for m in members]
        print_json({"version": 1, "members": public})
        return
    rows = [
        (
            m.name,
            m.role,
            ", ".join(m.runs or "*"),
            m.examples,
            day(m.enrolled_at),
            day(m.revoked_at),
        )
        for m in members
    ]
    lines = table(("NAME", "ROLE", "RUNS", "EXAMPLES", "ENROLLED", "REVOKED"), rows)
    typer.echo("\n".join(lines) or "nobody is enrolled")
