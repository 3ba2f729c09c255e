"""FedAvg and the ensemble under the same attack, on the sample that ships with the package."""

import json
import sys
from pathlib import Path

from rich.console import Console
from rich.table import Table

from fedserve_lab import terminal
from fedserve_lab.result import SimulationResult
from fedserve_lab.settings import Settings

RULES = {"fedavg": "FedAvg", "ensemble": "Ensemble"}
_TITLE = "Fashion-MNIST sample, 30% of 20 clients sending −10× their update"
_SCENARIO = {
    "task": "fashion-mnist-mini",
    "attack": "sign-flip",
    "attack_fraction": 0.3,
    "non_iid": 0.4,
    "local_epochs": 2,
}


def run_demo(out: Path, rounds: int, seed: int, workers: int | None, as_json: bool) -> None:
    runs = [
        Settings.parse(_SCENARIO | {"rule": rule, "rounds": rounds, "seed": seed}) for rule in RULES
    ]
    print(f"{_TITLE}, over gRPC", file=sys.stderr)
    results = {
        run.rule: terminal.simulate_with_progress(run, out / run.rule, workers, log_every=5)
        for run in runs
    }
    plot = out / "accuracy.png"
    _plot(results, plot)
    if as_json:
        figures = {rule: terminal.figures(result, out / rule) for rule, result in results.items()}
        print(json.dumps(figures | {"plot": str(plot)}))
        return
    table = Table("Rule", "Accuracy", "Rounds", "Time")
    for rule, result in results.items():
        accuracy, seconds = f"{result.final_accuracy:.1%}", f"{result.seconds['total']:.0f} s"
        table.add_row(RULES[rule], accuracy, terminal.choices(result), seconds)
    Console().print(table)
    print(f"Plot: {plot}")


def _plot(results: dict[str, SimulationResult], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure = Figure(figsize=(7, 4), dpi=150, layout="constrained")
    axes = figure.subplots()
    for (rule, result), colour in zip(results.items(), ("#d55e00", "#0072b2"), strict=True):
        axes.plot(
            [row.record.number for row in result.rounds],
            [row.accuracy or 0 for row in result.rounds],
            color=colour,
            marker=".",
            label=f"{RULES[rule]}: {result.final_accuracy:.1%}",
        )
    axes.set(title=_TITLE, xlabel="Round", ylabel="Test accuracy", ylim=(0, 1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(path)
