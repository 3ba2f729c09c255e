"""Commands that work on a state directory."""

from pathlib import Path
from typing import Annotated

import typer

from fedserve.cli.output import cell, print_json
from fedserve.cli.place import JsonFlag, RunOption, locate

StateDir = Annotated[Path, typer.Argument(help="The server's state directory or config file.")]


def export(
    state_dir: StateDir,
    model: Annotated[
        Path, typer.Argument(help="The file to write: safetensors, or PyTorch's if it ends in .pt.")
    ],
    run: RunOption = None,
    number: Annotated[
        int | None, typer.Option("--round", help="A kept round instead of the latest.")
    ] = None,
    best: Annotated[
        bool, typer.Option("--best", help="The best model instead of the latest.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write the latest committed model. The server may be running.

    Example: fedserve export state model.safetensors
    """
    from fedserve.store.directory import find_run
    from fedserve.store.export import export_model

    if best and number is not None:
        raise typer.BadParameter("give either --best or --round")
    folder = find_run(locate(state_dir).state_dir, run)
    guarantee = export_model(folder, model, number, best)
    number = guarantee.pop("round")
    if as_json:
        print_json(
            {"version": 1, "run": folder.name, "round": number, "file": str(model), **guarantee}
        )
    else:
        typer.echo(f"wrote the model of round {number} to {model}")
        if guarantee:
            typer.echo("; ".join(f"{key} {cell(value)}" for key, value in guarantee.items()))


def rollback(
    state_dir: StateDir,
    number: Annotated[int, typer.Option("--round", "--to", help="The kept round to return to.")],
    run: RunOption = None,
) -> None:
    """Return a run to a kept round. The rule's and optimiser's state follow. Stop the server first.

    Example: fedserve rollback state --round 41
    """
    from fedserve.store.directory import find_run, lock
    from fedserve.store.writer import RunWriter

    state_dir = locate(state_dir).state_dir
    folder = find_run(state_dir, run)
    with lock(state_dir), RunWriter(folder) as store:
        store.rollback(number, f"the operator returned to round {number}")
    typer.echo(f"run {folder.name} is back at round {number}; `fedserve serve` goes on from there")
