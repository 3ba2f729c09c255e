"""`fedserve.aggregate` beside the same rules in ByzFL and Flower, where those are installed.

Each peer gets its input ready-made in its own format, outside the timed call.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from typing import Any

import numpy as np
import torch

from bench.cpu import CpuSuite
from bench.harness import Form
from bench.jobs import RULE_REFERENCES, attackers, rule_job
from bench.machine import installed_version
from bench.results import Measurement, Setting, Target
from bench.suite import ahead_of_peers

SPEEDUPS = {"median": 50, "trimmed-mean": 12, "krum": 8}
TARGET_SIZES = (10, 32)


def _byzfl_forms(label: str) -> dict[str, list[Form]]:
    # The package's __init__ imports torchvision, which its aggregators do not need.
    if "byzfl" not in sys.modules and (spec := find_spec("byzfl")):
        sys.modules["byzfl"] = module_from_spec(spec)
    byzfl = import_module("byzfl.aggregators.aggregators")
    runs = {
        "fedavg": lambda x: byzfl.Average()(x),
        "median": lambda x: byzfl.Median()(x),
        "trimmed-mean": lambda x: byzfl.TrMean(attackers(x))(x),
        "krum": lambda x: byzfl.Krum(attackers(x))(x),
    }
    return {
        rule: [
            Form(f"{label}, NumPy", "peer", run),
            Form(f"{label}, PyTorch", "peer", run, torch.from_numpy),
        ]
        for rule, run in runs.items()
    }


def _flower_forms(label: str) -> dict[str, list[Form]]:
    os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
    from flwr.app import ArrayRecord, RecordDict
    from flwr.server.strategy import aggregate as legacy
    from flwr.serverapp.strategy.fedtrimmedavg import trim_mean
    from flwr.serverapp.strategy.multikrum import select_multikrum

    def on_results(run: Any) -> Form:
        return Form(
            f"{label}, server.strategy",
            "peer",
            lambda results: run(results)[0],
            lambda rows: [([row], 1) for row in rows],
        )

    def fraction(rows: Any) -> float:
        return (attackers(rows) + 0.25) / len(rows)

    def records(rows: Any) -> list[RecordDict]:
        return [RecordDict({"arrays": ArrayRecord([row])}) for row in rows]

    def current_krum(contents: list[RecordDict]) -> Any:
        chosen = select_multikrum(contents, attackers(contents), 1)[0]
        return chosen.array_records["arrays"].to_numpy_ndarrays()[0]

    current = f"{label}, serverapp"
    return {
        "fedavg": [on_results(legacy.aggregate)],
        "median": [on_results(legacy.aggregate_median)],
        "trimmed-mean": [
            on_results(lambda results: legacy.aggregate_trimmed_avg(results, fraction(results))),
            Form(current, "peer", lambda rows: trim_mean(np.stack(rows), fraction(rows)), list),
        ],
        "krum": [
            on_results(lambda results: legacy.aggregate_krum(results, attackers(results), 0)),
            Form(current, "peer", current_krum, records),
        ],
    }


_PEERS = [
    ("ByzFL", "byzfl", _byzfl_forms, "pip install --no-deps byzfl"),
    ("Flower", "flwr", _flower_forms, "pip install flwr"),
]


class RuleSuite(CpuSuite):
    name = "rules"
    packages = ("torch", "scipy", "byzfl", "flwr")

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.jobs = {rule: rule_job(rule, threads) for rule in RULE_REFERENCES}
        self._peers, notes = [], []
        for title, package, forms, command in _PEERS:
            if version := installed_version(package):
                self._peers.append(forms(f"{title} {version}"))
            else:
                notes.append(f"{title} is left out; to add it: {command}")
        self.notes = notes

    def rivals(self, setting: Setting) -> list[Form]:
        return [self.floor, *(form for peer in self._peers for form in peer[setting.case])]

    def targets(self, setting: Setting, group: Sequence[Measurement]) -> Iterator[Target]:
        if setting.n in TARGET_SIZES:
            yield from ahead_of_peers(group, SPEEDUPS.get(setting.case))
