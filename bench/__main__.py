"""The command line: `python -m bench`."""

import math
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
from fedserve.kernels.cpu import available_cores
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
Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")]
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


def _progress(text: str) -> None:
    # No spinner: its thread would share the cores with what is being timed.
    Console(stderr=True, highlight=False, quiet=not sys.stderr.isatty()).print(text, style="dim")


def _run(suite: Suite, sizes: list[int], d: int, quick: bool, cases: list[str] | None) -> Report:
    return suite.run(
        sorted(set(sizes)),
        d,
        QUICK if quick else Effort(),
        list(dict.fromkeys(cases or ())),
        lambda setting: _progress(f"{setting.case}, n = {setting.n:,}"),
    )


@app.command()
def kernels(
    n: Sizes = None,
    d: Columns = MODEL_SIZE,
    threads: Threads = 1,
    device: Device = "cpu",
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
    """Every rule beside ByzFL, ByzPy and Flower, and the slow corners beside their floors.

    By default n is 10, 32, 100, 300, 1,000 and 4,000, which takes about six minutes; with --quick,
    10 and 32.
    """
    from bench.rules import SIZES, SPEEDUP_SIZES, RuleSuite

    sizes = n or list(SPEEDUP_SIZES if quick else SIZES)
    publish(_run(RuleSuite(threads), sizes, d, quick, case), out)


@app.command()
def rounds(
    n: Annotated[int, typer.Option("-n", min=3, help="Clients, each a process.")] = 10,
    d: Annotated[
        list[int] | None, typer.Option("-d", min=100, help="Parameters; repeat for several.")
    ] = None,
    device: Device = "cpu",
    case: Cases = None,
    transfer: Annotated[
        list[str] | None, typer.Option(help="Beside float32: bfloat16, int8 or int4; repeatable.")
    ] = None,
    mbit: Annotated[
        float | None, typer.Option(min=0.1, help="Each site's link, in Mbit/s each way.")
    ] = None,
    round_trip_ms: Annotated[float, typer.Option(min=0, help="That link's delay.")] = 0,
    flower: Annotated[bool, typer.Option(help="Time Flower too, if it is installed.")] = True,
    nvflare: Annotated[bool, typer.Option(help="Time NVFlare too, if it can run.")] = True,
    quick: Annotated[
        bool, typer.Option("--quick", help="Fewer rounds, a smaller model, the first four cases.")
    ] = False,
    out: Out = DEFAULT_OUT,
) -> None:
    """Whole rounds of a real server beside bare gRPC, Flower and NVFlare.

    The cases are fedavg, median, krum, overheads (TLS and metrics), defaults (guard and
    screened-mean on a real model), privacy, slow-link, long-link and site-memory. A link applies to
    the first three, and replaces those of slow-link and long-link.

    The default sizes need about 16 GB. Servers use every core, and keep their state under --out:
    choose a folder on the disk that you want timed. NVFlare runs only under `unshare -rn`.
    """
    from bench.rounds.link import Link
    from bench.rounds.peers import Peers, switch_on_loopback
    from bench.rounds.suite import Plan, RoundSuite

    link = Link(1e6 * (mbit or math.inf), round_trip_ms / 1e3) if mbit or round_trip_ms else None
    plan = Plan(n, d or (), case or (), transfer or (), link, quick)
    switch_on_loopback()
    publish(RoundSuite(plan, device, out, Peers(out, flower, nvflare)).run(_progress), out)


@app.command()
def scale(
    case: Cases = None,
    shrink: Annotated[int, typer.Option(min=1, max=100, help="Divides every size.")] = 1,
    quick: Annotated[bool, typer.Option("--quick", help="Fewer rounds, sizes ÷ 10.")] = False,
    out: Out = DEFAULT_OUT,
) -> None:
    """1,000 uploads, 10,000 connections, a 2 GiB model, spilling, bfloat16, shards; and a tenth.

    The 2 GiB model needs about 14 GB of memory, and 13 GB of disk under --out.
    """
    from bench.scale.suite import ScaleSuite

    suite = ScaleSuite(out, 0.3 if quick else 3, max(shrink, 10) if quick else shrink)
    publish(suite.run(case or (), _progress), out)


@app.command()
def field(
    task: Annotated[list[str] | None, typer.Option(help="Only this task; repeatable.")] = None,
    part: Annotated[
        list[str] | None, typer.Option(help="clean, faults, no-data or transfer; repeatable.")
    ] = None,
    seed: Annotated[list[int] | None, typer.Option(min=0, help="Repeat for several.")] = None,
    samples: Annotated[
        Path | None,
        typer.Option(help="The folder with heart disease, Sentiment140, FEMNIST and CIFAR-10."),
    ] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Default: every core.")] = None,
    out: Annotated[Path, typer.Option(help="Folder for the JSON and the tables.")] = DEFAULT_OUT,
) -> None:
    """The default rules beside FedAvg and the median, on small tasks of many kinds.

    By default the seeds are 31, 32 and 33. Tasks that need --samples are left out without it.
    """
    from bench.field import report, suite

    parts = list(dict.fromkeys(part or suite.PARTS))
    runs = suite.plan(task or suite.available_tasks(samples), seed or [31, 32, 33], parts, samples)
    out.mkdir(parents=True, exist_ok=True)
    results = suite.play_all(runs, samples, workers or available_cores(), _progress)
    suite.save(results, out / "field.json")
    text = "\n".join(report.tables(results, parts))
    (out / "field.md").write_text(text + "\n", encoding="utf-8")
    print(f"{text}\nWrote {out / 'field'}.json and .md")


@app.command("all")
def all_suites(
    quick: Annotated[bool, typer.Option("--quick", help="About two minutes.")] = False,
    out: Out = DEFAULT_OUT,
) -> None:
    """kernels, rules, rounds and scale on the CPU, each at its default sizes."""
    kernels([10, 32] if quick else None, quick=quick, out=out)
    rules([10] if quick else None, quick=quick, out=out)
    rounds(quick=quick, out=out)
    scale(quick=quick, out=out)


@app.command()
def compare(before: Path, after: Path) -> None:
    """What changed between two result files, beyond their spread."""
    show_comparison(Report.load(before), Report.load(after), console)


if __name__ == "__main__":
    try:
        app(prog_name="python -m bench")
    except (FedserveError, OSError, MemoryError) as error:
        sys.exit(f"error: {error}")
