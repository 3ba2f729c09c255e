"""`fedserve study`."""

import signal
import sys
import tomllib
from pathlib import Path
from typing import Annotated, Any

import typer

from fedserve.errors import ConfigError


def register(app: typer.Typer) -> None:
    app.command()(study)


def study(
    study: Annotated[
        str, typer.Argument(help="A TOML file, or a shipped grid such as quick, study-a, study-b.")
    ],
    out: Annotated[
        Path | None, typer.Option(help="The folder for results; finished runs in it are skipped.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Cores to use here. Default: all.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster instead.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Replace a key in every grid: seed=0."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only check and count runs.")] = False,
    report_only: Annotated[
        bool, typer.Option("--report-only", help="Report on the runs finished so far.")
    ] = False,
) -> None:
    """Run a grid of simulations, and write an HTML report with CSV files.

    Example: fedserve study quick --out out/quick
    """
    from fedserve.kernels.cpu import available_cores
    from fedserve_lab.study import console
    from fedserve_lab.study.executors import DaskExecutor, LocalExecutor
    from fedserve_lab.study.grid import find_study
    from fedserve_lab.study.plan import plan
    from fedserve_lab.study.store import Store

    if scheduler and workers:
        raise ConfigError("--workers is for this machine; with --scheduler the cluster decides")
    path = find_study(study)
    planned = plan(path, dict(map(_override, overrides or [])))
    executor = DaskExecutor(scheduler) if scheduler else LocalExecutor(workers or available_cores())
    try:
        if dry_run:
            console.count(planned, path, Store(out) if out else None)
            return
        if out is None:
            raise ConfigError("name a folder for the results with --out")
        store = Store(out)
        store.prepare()
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that scratch files go too
        failed = 0 if report_only else console.run(planned, store, executor)
        console.report(planned, store)
    except OSError as error:
        raise ConfigError(f"cannot keep results in {out}: {error.strerror or error}") from error
    if failed:
        raise typer.Exit(1)


def _override(given: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in given.partition("="))
    if not equals:
        raise ConfigError(f"--set takes KEY=VALUE, not {given!r}")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value  # a name or a path, which the shell has stripped of its quotes
