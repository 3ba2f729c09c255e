"""The `fedserve` command. Commands import what they need when they run, to keep --help quick."""

import sys
from importlib.metadata import entry_points

import typer

from fedserve.cli import doctor, serve, state
from fedserve.errors import FedserveError


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Federated learning that stays right when clients lie, break or vanish.",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command in (serve.serve, state.export, state.rollback, doctor.doctor):
        app.command()(command)
    for plugin in entry_points(group="fedserve.commands"):
        plugin.load()(app)
    return app


def main() -> None:
    try:
        build_app()(prog_name="fedserve")
    except (FedserveError, OSError) as error:
        sys.exit(f"error: {error}")
