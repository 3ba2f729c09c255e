"""Commands that work on a state directory."""

from pathlib import Path
from typing import Annotated

import typer

StateDir = Annotated[Path, typer.Argument(help="The server's state directory.")]
RunName = Annotated[str | None, typer.Option("--run", help="Needed if there are several runs.")]


def export(
    state_dir: StateDir,
    model: Annotated[Path, typer.Argument(help="The safetensors file to write.")],
    run: RunName = None,
    number: Annotated[
        int | None, typer.Option("--round", help="A kept round instead of the latest.")
    ] = None,
) -> None:
    """Write the latest committed model. The server may be running.

    Example: fedserve export state model.safetensors
    """
    from fedserve.store.directory import find_run
    from fedserve.store.export import export_model

    number = export_model(find_run(state_dir, run), model, number)
    typer.echo(f"wrote the model of round {number} to {model}")


def rollback(
    state_dir: StateDir,
    number: Annotated[int, typer.Option("--round", "--to", help="The kept round to return to.")],
    run: RunName = None,
) -> None:
    """Return a run to a kept round, with its rule's and optimiser's state. Stop the server first.

    Example: fedserve rollback state --round 41
    """
    from fedserve.store.directory import find_run, lock
    from fedserve.store.writer import RunWriter

    folder = find_run(state_dir, run)
    with lock(state_dir), RunWriter(folder) as store:
        store.rollback(number, f"the operator returned to round {number}")
    typer.echo(f"run {folder.name} is back at round {number}; `fedserve serve` goes on from there")
