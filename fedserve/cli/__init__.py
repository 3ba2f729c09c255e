"""The `fedserve` command. Commands import what they need when they run, to keep --help quick."""

import os
import sys
from importlib.metadata import entry_points, version
from typing import Annotated

import typer
import typer.core

from fedserve.cli import access, audit, doctor, init, inspection, runs, serve, state, status
from fedserve.errors import FedserveError


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"fedserve {version('fedserve')}")
        raise typer.Exit


def _overview(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Federated learning that stays right when clients lie, break or vanish.

    \b
    Example: a server with three enrolled sites, over TLS
      fedserve certify fl.example.org
      fedserve enrol site-a site-b site-c
      fedserve serve fedserve.toml
      fedserve status
    """


def build_app() -> typer.Typer:
    typer.core.HAS_RICH = False  # else typer 0.20 escapes plain help for rich: \[default: 1]
    app = typer.Typer(
        callback=_overview,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for command in (
        *(init.init, serve.serve, status.status, status.dashboard, audit.audit),
        *(state.export, inspection.inspect, state.rollback),
        *(access.certify, access.enrol, access.amend, access.revoke, access.sites, doctor.doctor),
    ):
        app.command()(command)
    app.add_typer(runs.app, name="run")
    for plugin in entry_points(group="fedserve.commands"):
        plugin.load()(app)
    return app


def main() -> None:
    # gRPC's core would print a line of its own for each failed handshake, which anyone can cause.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        build_app()(prog_name="fedserve")
    except (FedserveError, OSError) as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        sys.exit(
            f"error: {error}. If this is a client-only install, this command needs the full one: "
            "`pip install .` in fedserve's source, with a C++ compiler"
        )
