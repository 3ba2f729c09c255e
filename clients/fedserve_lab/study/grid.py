"""Reads a study file and multiplies its lists out into the settings of single runs."""

import math
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any, Literal

from fedserve import plugins
from fedserve.errors import ConfigError, unknown_choice
from fedserve.parsing import StrictModel, read_toml
from fedserve_lab.attacks import registry as attacks
from fedserve_lab.scenario import check
from fedserve_lab.settings import Failure, Settings

SHIPPED = Path(__file__).with_name("grids")
MAX_RUNS = 100_000

FAULTS = {"dropout": "dropout", "stragglers": "stragglers", "partial-work": "partial_work"}
"""Failures that are no attack, and the setting that their `fraction` fills."""

_DEFAULTS = Settings()
_RENAMED = {
    "attack": "failure",
    "attack_fraction": "fraction",
    "attack_strength": "strength",
    "non_iid": "partition",
    "dirichlet": "partition",
}
# `evaluate_every` is left out, since the metrics need every round.
_KEYS = {_RENAMED.get(key, key) for key in Settings.model_fields} - {"evaluate_every"}
_BUNDLING_KEYS = ("task", "partition", "rule", "failure")
_WITHOUT_NATURAL_CLIENTS = ("fashion-mnist", "fashion-mnist-mini", "cifar10")


class Heading(StrictModel):
    version: Literal[1] = 1
    title: str = ""
    description: str = ""
    baselines: bool = True
    """Whether to add the failure-free FedAvg runs that degradation and composite refer to."""
    grid: list[dict[str, Any]] = [{}]


def find_study(given: str) -> Path:
    """A file, or the name of a shipped grid."""
    shipped = {path.stem: path for path in SHIPPED.glob("*.toml")}
    if Path(given).is_file() or Path(given).suffix:
        return Path(given)
    if given not in shipped:
        raise unknown_choice("study", given, shipped)
    return shipped[given]


def read_study(path: Path, overrides: Mapping[str, Any]) -> tuple[Heading, list[Settings]]:
    """`overrides` replace their keys in every grid."""
    shared = read_toml(path)
    given = {key: shared.pop(key) for key in Heading.model_fields if key in shared}
    if not shared and not given.get("grid"):
        raise ConfigError(f"{path} describes no runs: give it a task, rules and failures")
    heading = Heading.parse({"title": path.stem} | given, path)
    runs: list[Settings] = []
    for number, grid in enumerate(heading.grid or [{}], start=1):
        try:
            _check_keys(shared, also=set(Heading.model_fields))
            kept = {key: value for key, value in (shared | grid).items() if key not in overrides}
            axes = [_axis(key, values) for key, values in (kept | dict(overrides)).items()]
            if len(runs) + math.prod(map(len, axes)) > MAX_RUNS:
                raise ConfigError(f"the study has more than the limit of {MAX_RUNS:,} runs")
            runs += _checked(_settings(point) for point in _points(axes, set(overrides)))
        except ConfigError as error:
            place = f"{path}, grid {number}" if len(heading.grid) > 1 else path
            raise ConfigError(f"{place}: {error}") from None
    return heading, runs


def _check_keys(table: Mapping[str, Any], also: set[str] | None = None) -> None:
    for key in table:
        if key in _RENAMED:
            raise ConfigError(f"a study sets {key} through the key {_RENAMED[key]!r}")
        if key not in _KEYS:
            raise unknown_choice("key", key, _KEYS | (also or set()))


_Axis = list[tuple[str, dict[str, Any]]]


def _axis(key: str, given: Any) -> _Axis:
    """For each value: the axis's key and the settings that the value stands for."""
    values = given if isinstance(given, list) and key != "also" else [given]
    if not values:
        raise ConfigError(f"{key} is an empty list")
    tables = [v if isinstance(v, dict) and key in _BUNDLING_KEYS else {key: v} for v in values]
    for table in tables:
        _check_keys(table)
        if key not in table:
            raise ConfigError(f'a table in {key} needs a name, as in {{ {key} = "..." }}')
    return [(key, table) for table in tables]


def _points(axes: list[_Axis], overridden: set[str]) -> Iterator[dict[str, Any]]:
    for choice in product(*axes):
        point = {key: table[key] for key, table in choice}
        for _, table in choice:  # what a table brings along wins over the grid's own value
            point |= {key: value for key, value in table.items() if key not in overridden}
        yield point


def _settings(point: dict[str, Any]) -> Settings:
    partition, failure = point.pop("partition", None), point.pop("failure", "none")
    fraction = point.pop("fraction", _DEFAULTS.attack_fraction)
    strength = point.pop("strength", None)
    if partition is not None:
        point |= _partition(partition, point.get("task", _DEFAULTS.task))
    if not isinstance(failure, str):
        raise unknown_choice("failure", failure, [*attacks.BUILT_IN, *FAULTS])
    if failure in FAULTS:
        if FAULTS[failure] in point:
            raise ConfigError(f"failure {failure!r} takes its share from `fraction` alone")
        point[FAULTS[failure]] = fraction
    else:
        point |= {"attack": failure, "attack_fraction": fraction, "attack_strength": strength}
    try:
        return Settings.parse(point)
    except ConfigError as error:
        key, colon, problem = str(error).partition(":")
        raise ConfigError(_RENAMED.get(key, key) + colon + problem) from None


def _partition(given: Any, task: Any) -> dict[str, float]:
    match str(given).split():
        case ["natural"] if task in _WITHOUT_NATURAL_CLIENTS:
            raise ConfigError(f"task {task!r} has no natural clients; choose another partition")
        case ["natural"]:
            return {}
        case ["iid"]:
            return {"non_iid": 0}
        case ["non-iid" | "dirichlet" as kind, value] if value.replace(".", "", 1).isdecimal():
            return {kind.replace("-", "_"): float(value)}
    raise ConfigError(
        'partition must be "natural", "iid", "non-iid DEGREE" or "dirichlet ALPHA" '
        f'(as in "non-iid 0.4"), not {given!r}'
    )


def _checked(runs: Iterator[Settings]) -> Iterator[Settings]:
    """Also rewrites settings so that two runs which do the same are equal."""
    for settings in runs:
        if settings.attack not in attacks.BUILT_IN and ":" not in settings.attack:
            names = [*plugins.installed("attack", attacks.BUILT_IN), *FAULTS]
            if settings.attack not in names:
                raise unknown_choice("failure", settings.attack, names)
        if settings.attack == "none" or not settings.attack_fraction:
            settings = with_defaults(settings, set(Failure.model_fields))
        elif settings.attack_strength is None:
            strength = getattr(attacks.make_attack(settings), "strength", None)
            if isinstance(strength, int | float):
                settings = settings.model_copy(update={"attack_strength": float(strength)})
        if not settings.stragglers:
            settings = with_defaults(settings, {"min_delay", "max_delay"})
        check(settings)
        yield settings


def with_defaults(settings: Settings, keys: set[str]) -> Settings:
    return settings.model_copy(update={key: getattr(_DEFAULTS, key) for key in keys})
