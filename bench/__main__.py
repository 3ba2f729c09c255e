"""The command line: `python -m bench`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from bench.harness import QUICK, Effort
from bench.jobs import MODEL_SIZE
from bench.results import Report
from bench.suite import Suite
from bench.tables import show_comparison, show_report
from fedserve.errors import FedserveError
from fedserve.kernels.devices import choose_backend

app = typer.Typer(
    help="Times fedserve beside its floors and its peers, in one run with equal threads.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 120)

Sizes = Annotated[
    list[int] | None, typer.Option("-n", help="Number of updates; repeat for several.")
]
Columns = Annotated[int, typer.Option("-d", min=1, help="Parameters in each update.")]
Threads = Annotated[int, typer.Option(min=1, help="For fedserve and for every peer.")]
Cases = Annotated[list[str] | None, typer.Option("--case", help="Only this case; repeatable.")]
Quick = Annotated[bool, typer.Option("--quick", help="Fewer repeats.")]
Out = Annotated[Path, typer.Option(help="Folder for the JSON and the plot.")]

DEFAULT_OUT = Path("out/bench")


def publish(report: Report, out: Path) -> None:
    from bench.plots import plot_report

    show_report(report, console)
    out.mkdir(parents=True, exist_ok=True)
    report.save(out / f"{report.suite}.json")
    plot_report(report, out / f"{report.suite}.png")
    console.print(f"Wrote {out / report.suite}.json and .png")


def _run(suite: Suite, sizes: list[int], d: int, quick: bool, cases: list[str] | None) -> Report:
    # No spinner: its thread would share the cores with what is being timed.
    progress = Console(stderr=True, highlight=False, quiet=not sys.stderr.isatty())
    return suite.run(
        sorted(set(sizes)),
        d,
        QUICK if quick else Effort(),
        list(dict.fromkeys(cases or ())),
        lambda setting: progress.print(f"{setting.case}, n = {setting.n:,}", style="dim"),
    )


@app.command()
def kernels(
    n: Sizes = None,
    d: Columns = MODEL_SIZE,
    threads: Threads = 1,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    case: Cases = None,
    quick: Quick = False,
    out: Out = DEFAULT_OUT,
) -> None:
    """Each kernel beside one read of the matrix, NumPy, PyTorch and SciPy.

    By default n is 10, 32 and 100. With -n 1000 the peers need about 16 GB.
    """
    backend = choose_backend(device, threads)
    suite: Suite
    if backend.name == "cpu":
        from bench.kernels import KernelSuite

        suite = KernelSuite(threads)
    else:
        from bench.gpu import GpuSuite

        suite = GpuSuite(backend)
    publish(_run(suite, n or [10, 32, 100], d, quick, case), out)


@app.command()
def rules(
    n: Sizes = None,
    d: Columns = MODEL_SIZE,
    threads: Threads = 1,
    case: Cases = None,
    quick: Quick = False,
    out: Out = DEFAULT_OUT,
) -> None:
    """fedserve.aggregate beside ByzFL and Flower, where they are installed.

    By default n is 10 and 32.
    """
    from bench.rules import RuleSuite

    publish(_run(RuleSuite(threads), n or [10, 32], d, quick, case), out)


@app.command()
def compare(before: Path, after: Path) -> None:
    """What changed between two result files, beyond their spread."""
    show_comparison(Report.load(before), Report.load(after), console)


if __name__ == "__main__":
    try:
        app(prog_name="python -m bench")
    except (FedserveError, OSError, MemoryError) as error:
        sys.exit(f"error: {error}")
