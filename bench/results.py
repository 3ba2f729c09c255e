"""What a benchmark run found, and its JSON file."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from fedserve.errors import ConfigError

FORMAT_VERSION = 1

Role = Literal["fedserve", "variant", "floor", "peer"]
"""A variant is fedserve run another way, such as on more threads."""


@dataclass(frozen=True)
class Setting:
    """One job at one size: the forms that share a setting can be compared."""

    case: str
    n: int
    d: int
    threads: int
    device: str = "cpu"


@dataclass
class Measurement:
    setting: Setting
    form: str
    role: Role
    seconds: list[float]
    scaled: bool = False
    """A slow peer, timed on some of the columns and scaled up. No target rests on one."""
    extra_bytes: int | None = None
    """The rise in peak resident memory, less the result's own size; for a server, above idle."""
    cpu_seconds: list[float] = field(default_factory=list)
    """For whole rounds, the server's CPU time in each."""
    phases: dict[str, float] = field(default_factory=dict)
    """For whole rounds, the median seconds of each phase, from the server's own records."""

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def cpu(self) -> float:
        return statistics.median(self.cpu_seconds)


def spread(seconds: Sequence[float]) -> float:
    """Half the interquartile range, as a fraction of the median."""
    if len(seconds) < 2:
        return 0.0
    low, middle, high = statistics.quantiles(seconds, method="inclusive")
    return (high - low) / 2 / middle


@dataclass(frozen=True)
class Target:
    name: str
    value: float
    relation: Literal["at least", "at most"]
    bound: float
    unit: str = "×"

    @property
    def met(self) -> bool:
        return self.value >= self.bound if self.relation == "at least" else self.value <= self.bound


def fastest(measurements: Iterable[Measurement], role: Role) -> Measurement | None:
    timed = [each for each in measurements if each.role == role and not each.scaled]
    return min(timed, key=lambda each: each.median, default=None)


def by_setting(measurements: Sequence[Measurement]) -> dict[Setting, list[Measurement]]:
    groups: dict[Setting, list[Measurement]] = {}
    for measurement in measurements:
        groups.setdefault(measurement.setting, []).append(measurement)
    return groups


@dataclass
class Report:
    suite: str
    machine: dict[str, str]
    """Hardware and library versions."""
    measurements: list[Measurement] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def of_rounds(self) -> bool:
        """Whether it times a server's rounds, and not calls of a function."""
        return any(each.cpu_seconds for each in self.measurements)

    def save(self, path: Path) -> None:
        text = json.dumps({"version": FORMAT_VERSION, **asdict(self)}, indent=1)
        path.write_text(text + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> Report:
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] != FORMAT_VERSION:
                raise ValueError(f"its format is version {stored['version']}, not {FORMAT_VERSION}")
            measurements = [
                Measurement(**{**each, "setting": Setting(**each["setting"])})
                for each in stored["measurements"]
            ]
            if not all(min(each.seconds + each.cpu_seconds) > 0 for each in measurements):
                raise ValueError("a time is not above zero")
            targets = [Target(**each) for each in stored["targets"]]
            return cls(stored["suite"], stored["machine"], measurements, targets, stored["notes"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ConfigError(f"cannot read {path} as benchmark results: {error}") from error
