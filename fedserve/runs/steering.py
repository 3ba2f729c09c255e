"""Changes a stored run's settings, and keeps account of who changed what. It blocks."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from fedserve.config import RunConfig
from fedserve.engine.setup import Setup, adjusted
from fedserve.history import Change
from fedserve.names import without_password
from fedserve.rules.registry import default_f
from fedserve.runs.committer import Committer
from fedserve.runs.settings import Steering, Table
from fedserve.store.database import disk_errors
from fedserve.store.reader import RunReader
from fedserve.store.writer import RunWriter


def with_kept_defaults(config: RunConfig, store: RunReader | None) -> RunConfig:
    """A run that has never been given a rule, or an f, keeps the default that it began with."""
    rule, f = config.rule, config.rule_params.get("f")
    if store:
        given, active = store.fact("config"), store.settings()
        rule = rule or (None if given["rule"] else active["rule"])
        same_size = config.updates_per_round == (
            active["buffer_size"] or active["clients_per_round"]
        )
        if f is None and same_size and given["rule_params"].get("f") is None:
            f = active["rule_params"]["f"]
    params = {**config.rule_params, "f": default_f(config.updates_per_round) if f is None else f}
    return config.model_copy(update={"rule": rule, "rule_params": params})


def resolved(setup: Setup, weights: str | None) -> Table:
    """Every setting as it takes effect."""
    settings = setup.config.model_dump(mode="json")
    settings.update(rule=setup.rule_name, config=setup.training, weights=weights)
    settings["task_params"].pop("data_dir", None)  # data may move
    if uri := setup.config.tracking.mlflow:  # changes go to the log and the audit record
        settings["tracking"]["mlflow"] = without_password(uri)
    return dict(json.loads(json.dumps(settings)))


class Helm:
    """New settings take effect when the run is next loaded with no round open."""

    def __init__(
        self,
        store: RunWriter,
        committer: Committer,
        given: RunConfig,
        steering: Steering,
        permit: Callable[[RunConfig], None],
    ) -> None:
        self._store, self._committer, self._permit = store, committer, permit
        self._given, self._steering = given, steering
        self.pending: list[Change] = []

    def note_start(self, facts: Table, wanted: Table, is_deferred: bool) -> None:
        store = self._store
        changes = self._steering.changes(store.settings(), wanted)
        if is_deferred:
            self.pending = changes
        elif changes:
            facts = facts | {
                "meaning": wanted,
                "changes": store.fact("changes") + list(map(asdict, changes)),
            }
        store.set_facts(**facts, steering=json.loads(json.dumps(self._steering.stored())))

    def steer(self, settings: Mapping[str, Any], by: str, number: int) -> list[Change]:
        """Tries them as a start would, and raises with nothing changed if they cannot work."""
        setup, active = self._committer.setup, self._store.settings()
        current = self._steering.applied_to(self._given)
        current = current.model_copy(update={"rule": current.rule or active["rule"]})
        steering = self._steering.extended(settings, by, current, setup.training)
        config = steering.applied_to(self._given)
        self._permit(config)
        config = with_kept_defaults(config, self._store)
        try:
            tried = adjusted(setup, config, self._committer.state.model, number)
        finally:
            if setup.validator:
                setup.validator.take_faults()
        with disk_errors(self._store.folder):
            self._store.set_facts(steering=steering.stored())
        self._steering = steering
        self.pending = steering.changes(active, resolved(tried, active["weights"]))
        return self.pending
