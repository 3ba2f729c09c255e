"""`python -m bench.guard`: `guard` beside its yardsticks, under every attack, through the lab."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import mean
from typing import Any

from bench.lab import cached_run
from fedserve_lab.result import SimulationResult
from fedserve_lab.settings import Settings

_SHORT = {"non_iid": 0.4, "rounds": 30, "local_epochs": 1}
_ATTACKS: dict[str, dict[str, Any]] = {
    "label-flip": {"attack": "label-flip"},
    "sign-flip-x1": {"attack": "sign-flip", "attack_strength": 1},
    "sign-flip-x10": {"attack": "sign-flip"},
    "random-update": {"attack": "random-update"},
    "alie": {"attack": "alie"},
    "ipm": {"attack": "ipm"},
    "min-max": {"attack": "min-max"},
    "backdoor": {"attack": "backdoor"},
}
_AWARE: dict[str, dict[str, Any]] = {
    "stealth-backdoor": {"attack": "stealth-backdoor"},
    "late-backdoor": {"attack": "backdoor", "attack_start": 21},
    "inflated-backdoor": {
        "attack": "backdoor",
        "inflate": 100,
        "enrol_sizes": False,
        "weighting": "examples",
    },
    "small-update": {"attack": "small-update"},
}


@dataclass(frozen=True)
class Case:
    name: str
    settings: dict[str, Any]
    yardstick: dict[str, Any] | None
    """The run to compare with: the oracle under attack, FedAvg without."""


def cases(samples: Path | None) -> Iterator[Case]:
    def attacked(name: str, attack: dict[str, Any], fraction: float) -> Case:
        # The oracle's attackers all decline, so one run serves every attack.
        oracle = {"rule": "oracle", "attack": "random-update", "attack_fraction": fraction}
        settings = {**_SHORT, **attack, "attack_fraction": fraction}
        return Case(f"{name}-{fraction:.0%}", settings, _SHORT | oracle)

    def clean(name: str, **settings: Any) -> Case:
        return Case(f"clean/{name}", settings, settings | {"rule": "fedavg", "enrol_sizes": True})

    for fraction in (0.5, 0.3):
        for name, attack in _ATTACKS.items():
            yield attacked(f"attack/{name}", attack, fraction)
    for name in ("label-flip", "sign-flip-x1", "sign-flip-x10"):
        yield attacked(f"attack/{name}", _ATTACKS[name], 0.8)
    yield attacked("attack/backdoor", _ATTACKS["backdoor"], 0.1)

    yield clean("plain", **_SHORT)
    yield clean("dropout", **_SHORT, dropout=0.4)
    yield clean("200-validation", **_SHORT, validation_size=200)
    unequal = {**_SHORT, "clients": 10, "size_ratio": 20, "weighting": "examples"}
    yield clean("unequal-enrolled", **unequal)
    yield clean("unequal-unenrolled", **unequal, enrol_sizes=False)
    if samples is not None:
        yield clean("heart-disease", task="heart-disease", data_dir=samples, weighting="examples")
        yield clean("cifar10", **_SHORT, task="cifar10", data_dir=samples, clients=20)
    yield Case("control/validation-only", _SHORT | {"rule": "validation-only"}, None)

    for name, attack in _AWARE.items():
        yield attacked(f"aware/{name}", attack, 0.5)
    for name in ("backdoor", "label-flip", "sign-flip-x10"):
        yield Case(
            f"full/{name}-50%", {"non_iid": 0.4, **_ATTACKS[name], "attack_fraction": 0.5}, None
        )


def table_row(name: str, result: SimulationResult, yardstick: SimulationResult | None) -> str:
    def percent(value: float | None) -> str:
        return "" if value is None else f"{100 * value:.1f}"

    records = [played.record for played in result.rounds]
    standing = {
        client.client_id: client.standing
        for record in records
        for client in record.clients
        if client.standing and client.client_id not in result.affected
    }
    cells = [
        name,
        percent(result.final_accuracy),
        percent(yardstick.final_accuracy if yardstick else None),
        percent(result.backdoor_accuracy),
        f"{list(standing.values()).count('excluded')} of {len(standing)}",
        f"{mean(r.seconds.get('rule', 0) + r.seconds.get('validation', 0) for r in records):.2f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "patterns", nargs="*", default=["*"], help="cases to run, such as 'clean/*'"
    )
    parser.add_argument("--out", type=Path, required=True, help="finished runs in it are reused")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--samples", type=Path, help="the folder with CIFAR-10 and heart disease")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    known = list(cases(arguments.samples))
    chosen = {}
    for pattern in arguments.patterns:
        matching = {case.name: case for case in known if fnmatchcase(case.name, pattern)}
        if not matching:
            parser.error(f"no case matches {pattern!r}; cases: {', '.join(c.name for c in known)}")
        chosen.update(matching)

    print("| Case | Accuracy | Yardstick | Backdoor | Honest excluded | Seconds a round |")
    print("|---|---|---|---|---|---|")

    def run(given: dict[str, Any]) -> SimulationResult:
        settings = Settings(**given, seed=arguments.seed, evaluate_every=0)
        return cached_run(settings, arguments.out, arguments.workers)

    for case in chosen.values():
        result, yardstick = run(case.settings), run(case.yardstick) if case.yardstick else None
        print(table_row(case.name, result, yardstick), flush=True)


if __name__ == "__main__":
    main()
