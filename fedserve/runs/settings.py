"""A run's settings: those that it is given, what operators set on top, and what may change."""

import copy
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from fedserve.config import RunConfig
from fedserve.errors import ConfigError
from fedserve.history import Change

Table = dict[str, Any]

FIXED = (
    *("name", "task", "task_params", "weights", "seed", "transfer"),
    *("frozen", "local", "buffers", "tied"),
)
"""With other values, it would be another run, or not the one that its sites have joined."""
OF_A_ROUND = (
    *("rule", "rule_params", "strict", "weighting", "optimizer", "config", "scaffold"),
    *("clients_per_round", "max_staleness", "buffer_size"),
)
"""An open round keeps the values that it was opened with."""
THE_CONFIG = "the config"


def flat(table: Mapping[str, Any], prefix: str = "") -> Table:
    """With dots for what is nested."""
    values: Table = {}
    for key, value in table.items():
        values |= (
            flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return values


def differing(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    old, new = flat(before), flat(after)
    return {k: (old.get(k), new.get(k)) for k in sorted({*old, *new}) if old.get(k) != new.get(k)}


@dataclass(frozen=True)
class Steering:
    """What `fedserve run set` has laid over the given config."""

    overrides: dict[str, tuple[Any, str, float]] = field(default_factory=dict)
    """By dotted key, oldest first: the value, who set it, and when."""

    def extended(
        self, settings: Mapping[str, Any], by: str, current: RunConfig, training: Table
    ) -> Self:
        """`current` and `training` are the run's as they stand."""
        known = flat({"config": training})
        for key, value in settings.items():
            _check_settable(key, value, known.get(key))
        given = _implied(settings, current, training) | dict(settings)
        if isinstance(given.get("optimizer"), str):
            given["optimizer"] = {"name": given["optimizer"]}
        kept = self._without(lambda key: any(_within(key, new) for new in given))
        outermost_first = sorted(given, key=lambda key: key.count("."))
        added = {key: (given[key], by, time.time()) for key in outermost_first}
        return replace(self, overrides=kept.overrides | added)

    def after_edit(self, before: Table, after: Table) -> Self:
        """A value that has been edited in the config since takes the place of what was set."""
        edited = list(differing(before, after))
        if "rule" in edited:
            edited.append("rule_params")
        elif {"rule", "rule_params"} <= self.overrides.keys():  # the config's are another rule's
            edited = [key for key in edited if not _within(key, "rule_params")]
        return self._without(lambda key: any(_within(key, x) or _within(x, key) for x in edited))

    def _without(self, is_dropped: Callable[[str], bool]) -> Self:
        return replace(
            self, overrides={k: x for k, x in self.overrides.items() if not is_dropped(k)}
        )

    def applied_to(self, given: RunConfig) -> RunConfig:
        if not self.overrides:
            return given
        table = given.model_dump(mode="json")
        for key, (value, _, _) in self.overrides.items():
            *path, last = key.split(".")
            place = table
            for part in path:
                if not isinstance(place := place.setdefault(part, {}), dict):
                    raise ConfigError(f"{key}: {part} is no table")
            place[last] = copy.deepcopy(value)
        return RunConfig.parse(table)

    def changes(self, before: Table, after: Table) -> list[Change]:
        """A default that follows from what an operator has set, such as f, counts as theirs."""
        found = differing(before, after)
        authors = {
            key: (by, at)
            for key in found
            for own, (_, by, at) in self.overrides.items()
            if _within(key, own)
        }
        if "clients_per_round" in authors:
            authors.setdefault("rule_params.f", authors["clients_per_round"])
        edited = THE_CONFIG, time.time()
        return [Change(key, *values, *authors.get(key, edited)) for key, values in found.items()]

    def stored(self) -> Table:
        return asdict(self)


def _within(key: str, outer: str) -> bool:
    return key == outer or key.startswith(f"{outer}.")


def _implied(settings: Mapping[str, Any], current: RunConfig, training: Table) -> Table:
    """A table of the task's keeps its other keys, and a new rule drops the old one's parameters."""
    paths = [key.split(".") for key in settings]
    tables = {path[1] for path in paths if path[0] == "config" and len(path) > 2}
    implied = {
        f"config.{x}": training[x] for x in (tables & training.keys()) - current.config.keys()
    }
    if settings.get("rule", current.rule) != current.rule:
        implied["rule_params"] = {key: x for key, x in current.rule_params.items() if key == "f"}
    return implied


def _check_settable(key: str, value: Any, present: Any) -> None:
    if (top := key.partition(".")[0]) in FIXED:
        raise ConfigError(f"{top} cannot change once a run exists; start a new run from an export")
    if top == "privacy" and key != "privacy.clip":
        raise ConfigError(f"{key} is a promise to the sites; only the run's config can change it")
    if top == "device":
        raise ConfigError("to change the device, edit the config and restart the server")
    if key == "rule" and value is None:
        raise ConfigError("rule: name one")
    if isinstance(present, int | float) and isinstance(value, str):
        kind = "true or false" if isinstance(present, bool) else "a number"
        raise ConfigError(f"{key} needs {kind}, not {value[:40]!r}")
