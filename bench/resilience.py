"""The command line: `python -m bench.resilience`."""

import logging
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from tests.resilience.findings import Findings, Stuck

app = typer.Typer(
    help="Proves fedserve's promises against a real server. Exits with 1 if one is broken.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Count = Annotated[int, typer.Option(min=1)]
Clients = Annotated[int, typer.Option(min=2)]
Values = Annotated[int, typer.Option(min=16, help="Parameters in the model.")]
Seed = Annotated[int, typer.Option(min=0)]

_MAX_SHOWN = 20


def _report(prove: Callable[[Path], Findings]) -> None:
    folder, started = Path(tempfile.mkdtemp(prefix="fedserve-resilience-")), time.monotonic()
    try:
        findings = prove(folder)
    except Stuck as error:
        findings = Findings(broken=[str(error)])
    for name, figure in {**findings.figures, "seconds": round(time.monotonic() - started)}.items():
        print(f"{name}: {figure}")
    for promise in findings.broken[:_MAX_SHOWN]:
        print(f"BROKEN: {promise}")
    if findings.broken:
        sys.exit(f"{len(findings.broken)} failed; the state and logs are in {folder}")
    shutil.rmtree(folder)
    print("Every promise held.")


@app.command()
def crash(
    kills: Count = 200,
    clients: Clients = 4,
    values: Values = 20_000,
    seed: Seed = 0,
    transfer: str = "float32",
) -> None:
    """`kill -9` at random moments; the run ends bit for bit as an uninterrupted one."""
    from tests.resilience.crash import prove

    _report(lambda folder: prove(folder, kills, clients, values, seed, transfer))


@app.command()
def spending(kills: Count = 50, clients: Clients = 3, seed: Seed = 0) -> None:
    """`kill -9` and a rollback; the privacy ledger covers every model that a site received."""
    from tests.resilience.spending import prove

    _report(lambda folder: prove(folder, kills, clients, seed))


@app.command()
def faults(
    rounds: Annotated[int, typer.Option(min=2)] = 3,
    clients: Clients = 2,
    stride: Annotated[int, typer.Option(min=1, help="Try only every Nth fault.")] = 1,
    seed: Seed = 0,
) -> None:
    """A fault at each write, sync, rename and commit, and a power cut after each."""
    from tests.resilience.faults import prove

    _report(lambda folder: prove(folder, rounds, clients, stride, seed))


@app.command()
def soak(
    rounds: Annotated[int, typer.Option(min=10)] = 2000, values: Values = 20_000, seed: Seed = 0
) -> None:
    """Churn and cut uploads; memory, descriptors and threads stay flat."""
    from tests.resilience.soak import prove

    _report(lambda folder: prove(folder, rounds, values, seed))


@app.command()
def fuzz(calls: Annotated[int, typer.Option(min=1000)] = 100_000, seed: Seed = 0) -> None:
    """Malformed and out-of-order calls; no crash, no hang, no change to the model."""
    from tests.resilience.fuzz import prove

    _report(lambda folder: prove(folder, calls, seed))


if __name__ == "__main__":
    logging.disable()  # clients would report every outage that a proof causes
    app(prog_name="python -m bench.resilience")
