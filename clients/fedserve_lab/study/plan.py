"""A study's distinct runs, each with an id and the labels under which it is reported."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from fedserve_lab.settings import Failure, Settings
from fedserve_lab.study.grid import FAULTS, read_study, with_defaults

_RULE_KEYS = {"rule", "rule_params", "f", "strict", "min_clients", "prox_mu"}
_FAILURE_KEYS = {*Failure.model_fields, *FAULTS.values(), "also", "min_delay", "max_delay"}
_SETUP_KEYS = set(Settings.model_fields) - _RULE_KEYS - _FAILURE_KEYS - {"seed"}


@dataclass(frozen=True, eq=False)
class Run:
    settings: Settings
    id: str
    """A digest of the settings: an edited study keeps exactly the results that still apply."""
    ideal_id: str
    """The run of failure-free FedAvg on the same data and seed."""
    is_added_baseline: bool
    setup: str
    """The task, the partition and the training protocol."""
    failure: str
    rule: str

    def __str__(self) -> str:
        return f"{self.setup} | {self.failure} | {self.rule} | seed {self.settings.seed}"


@dataclass(frozen=True)
class Study:
    title: str
    description: str
    runs: list[Run]


def plan(path: Path, overrides: Mapping[str, Any] | None = None) -> Study:
    heading, listed = read_study(path, overrides or {})
    asked = {_run_id(settings): settings for settings in listed}
    ideals = {_run_id(ideal): ideal for ideal in map(_ideal, listed)} if heading.baselines else {}
    distinct = {key: ideal for key, ideal in ideals.items() if key not in asked} | asked
    every = list(distinct.values())
    labels = zip(
        _labels(every, _setup_name, _SETUP_KEYS),
        _labels(every, _failure_name, _FAILURE_KEYS),
        _labels(every, lambda settings: settings.rule, _RULE_KEYS),
        strict=True,
    )
    runs = [
        Run(settings, key, _run_id(_ideal(settings)), key not in asked, *label)
        for (key, settings), label in zip(distinct.items(), labels, strict=True)
    ]
    return Study(heading.title, heading.description, runs)


def _run_id(settings: Settings) -> str:
    given = settings.model_dump(mode="json", exclude_defaults=True)
    given |= {"task": settings.task, "rule": settings.rule}
    return xxhash.xxh3_64_hexdigest(json.dumps(given, sort_keys=True).encode())


def _ideal(settings: Settings) -> Settings:
    return with_defaults(settings, _RULE_KEYS | _FAILURE_KEYS).model_copy(update={"rule": "fedavg"})


def partition_name(settings: Settings) -> str | None:
    """None: the task's own."""
    if settings.dirichlet is not None:
        return f"dirichlet {settings.dirichlet:g}"
    if settings.non_iid is not None:
        return f"non-iid {settings.non_iid:g}" if settings.non_iid else "iid"
    return None


def _setup_name(settings: Settings) -> str:
    return ", ".join(filter(None, [settings.task, partition_name(settings)]))


def _failure_name(settings: Settings) -> str:
    shares = [(failure.attack, failure.attack_fraction) for failure in settings.failures]
    shares += [(name, getattr(settings, key)) for name, key in FAULTS.items()]
    return " + ".join(f"{name} {100 * share:g}%" for name, share in shares if share) or "none"


def _labels(runs: Sequence[Settings], name: Callable[[Settings], str], keys: set[str]) -> list[str]:
    """Each run's name, followed by those of `keys` that tell it from others of that name."""
    values = [run.model_dump(mode="json", include=keys) for run in runs]
    seen: dict[tuple[str, str], set[str]] = defaultdict(set)
    for run, given in zip(runs, values, strict=True):
        for key, value in given.items():
            seen[name(run), key].add(_shown(value))
    return [
        ", ".join(
            [name(run)]
            + [
                f"{key.removeprefix('attack_')} {_shown(value)}"
                for key, value in given.items()
                if len(seen[name(run), key]) > 1 and value not in (None, {}, [])
            ]
        )
        for run, given in zip(runs, values, strict=True)
    ]


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_shown(value[key])}" for key in sorted(value)) + "}"
    return value if isinstance(value, str) else json.dumps(value).removesuffix(".0")
