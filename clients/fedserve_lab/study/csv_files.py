"""Writes a study's figures as tidy CSV: one observation a row."""

import csv
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from fedserve.names import csv_cell
from fedserve_lab.study.analysis import Scenario, ScoredRun, grouped, ranking
from fedserve_lab.study.plan import Run, partition_name

Row = dict[str, Any]


def write_csv_files(folder: Path, runs: Sequence[ScoredRun], scenarios: Sequence[Scenario]) -> None:
    tables = {
        "runs": _runs(runs),
        "rounds": _rounds(runs),
        "summary": _summary(scenarios),
        "comparisons": _comparisons(scenarios),
        "ranking": _ranking(scenarios),
    }
    for name, rows in tables.items():
        with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            if first := next(rows, None):
                writer = csv.writer(file)
                writer.writerow(first)
                writer.writerows(map(csv_cell, row.values()) for row in chain([first], rows))


def _labels(run: Run) -> Row:
    settings = run.settings
    return {
        "setup": run.setup,
        "failure": run.failure,
        "rule": run.rule,
        "task": settings.task,
        "partition": partition_name(settings),
        "attack": settings.attack,
        "fraction": settings.attack_fraction if settings.attack != "none" else 0,
        "strength": settings.attack_strength,
        "dropout": settings.dropout,
        "stragglers": settings.stragglers,
    }


def _runs(runs: Sequence[ScoredRun]) -> Iterator[Row]:
    for run, curves, metrics in runs:
        sizes = {"rounds": len(curves.accuracy), "seconds": round(curves.seconds, 1)}
        noise = None if curves.epsilon is None else "seeded"
        origin = {"made_by": curves.made_by, "epsilon": curves.epsilon, "noise": noise}
        yield {"run": run.id, **_labels(run), "seed": run.settings.seed} | sizes | metrics | origin


def _rounds(runs: Sequence[ScoredRun]) -> Iterator[Row]:
    for run, curves, _ in runs:
        columns = zip_longest(curves.accuracy, curves.backdoor_accuracy, curves.chosen)
        for number, (accuracy, backdoor, chosen) in enumerate(columns, start=1):
            yield {
                "run": run.id,
                "round": number,
                "accuracy": accuracy,
                "backdoor_accuracy": backdoor,
                "chosen": chosen,
            }


def _summary(scenarios: Sequence[Scenario]) -> Iterator[Row]:
    for scenario in scenarios:
        for c in scenario.configurations:
            spread = {"final_min": min(c.finals), "final_max": max(c.finals)}
            yield _labels(c.run) | {"seeds": len(c.seeds)} | c.metrics | spread


def _comparisons(scenarios: Sequence[Scenario]) -> Iterator[Row]:
    for scenario in scenarios:
        for better, worse, u, p in scenario.comparisons:
            yield {
                "setup": scenario.run.setup,
                "failure": scenario.run.failure,
                "rule": better.run.rule,
                "other_rule": worse.run.rule,
                "difference": better.final - worse.final,
                "u": u,
                "p": p,
            }


def _ranking(scenarios: Sequence[Scenario]) -> Iterator[Row]:
    for setup, own in grouped(scenarios, lambda scenario: scenario.run.setup).items():
        for rank in ranking(own):
            yield {"setup": setup} | rank._asdict()
