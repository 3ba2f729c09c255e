"""Opens a run's folder: creates it, or checks that it is still the same run."""

import json
import logging
import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from fedserve.config import RunConfig, ServerConfig
from fedserve.engine.setup import Setup, adjusted, set_up
from fedserve.errors import ConfigError, StateError
from fedserve.kernels.base import Backend
from fedserve.names import one_line, without_password
from fedserve.rounds.assignments import Policy
from fedserve.rounds.machine import RoundMachine
from fedserve.runs.committer import Committer
from fedserve.runs.embedding import Embedding
from fedserve.runs.initial import initial
from fedserve.runs.settings import FIXED, OF_A_ROUND, Steering, Table, differing
from fedserve.runs.steering import Helm, resolved, with_kept_defaults
from fedserve.store.best import Scores
from fedserve.store.database import disk_errors
from fedserve.store.directory import DATABASE, run_folder
from fedserve.store.disk import Disk
from fedserve.store.writer import RunWriter
from fedserve.tasks.task import Task
from fedserve.tensors.layout import Layout
from fedserve.tensors.state import ModelState

log = logging.getLogger("fedserve")


def open_run(
    given: RunConfig,
    server: ServerConfig,
    origin: str,
    embedding: Embedding,
    permit: Callable[[RunConfig], None],
    backend: Backend,
) -> tuple[RoundMachine, Committer, Helm]:
    """A refusal changes no file. `permit` refuses what an operator may not set."""
    folder, disk = run_folder(server.state_dir, given.name), embedding.disk or Disk()
    facts: dict[str, Any] = {"config": given.model_dump(mode="json"), "origin": origin}
    with ExitStack() as on_error:
        store, steering, number = None, Steering(), 1
        if (folder / DATABASE).exists():
            store = on_error.enter_context(RunWriter(folder, disk))
            earlier = RunConfig.parse(store.fact("config"))
            _refuse_other_privacy(earlier, given)
            steering = Steering(**store.fact("steering"))
            steering = steering.after_edit(earlier.model_dump(mode="json"), facts["config"])
            progress = store.fact("progress")
            number = progress["number"] + (not progress["open"])
        for key, (value, by, _) in steering.overrides.items():
            log.info(
                "%s, as %s has set it, whatever the config says",
                one_line(without_password(f"{key} = {value!r}")),
                by,
            )
        config = steering.applied_to(given)
        if steering.overrides:
            permit(config)
        config = with_kept_defaults(config, store)
        task, order, layout, weights = initial(config, embedding.task, store)
        setup = replace(
            set_up(config, task, backend, layout, number), noise_seed=embedding.noise_seed
        )
        wanted = resolved(setup, weights)
        with disk_errors(folder):
            if store is None:
                facts |= {"meaning": wanted, "layout": setup.layout.to_json(), "state": "running"}
                store = on_error.enter_context(_create(folder, facts, task, setup, disk))
            _refuse_another_run(store, wanted, setup.layout)
            del task
            if setup.privacy and setup.noise_seed is not None:
                log.warning("the privacy noise is seeded, so it protects nobody")
                store.set_facts(seeded_noise=True)
            setup, is_deferred = _for_the_open_round(setup, store, wanted)
            budget = server.memory_budget_mb
            policy = _policy(setup, server, store.fact("progress"))
            committer = Committer(setup, policy, store, order, budget and budget << 20)
            machine = committer.restored_machine(embedding.roster)
            helm = Helm(store, committer, given, steering, permit)
            helm.note_start(facts, wanted, is_deferred)
        on_error.pop_all()
    return machine, committer, helm


def _for_the_open_round(setup: Setup, store: RunWriter, wanted: Table) -> tuple[Setup, bool]:
    """It ends with the settings that it began with, if they still work."""
    progress, active = store.fact("progress"), store.settings()
    if progress["open"] and any(active[key] != wanted[key] for key in OF_A_ROUND):
        kept = {key: active[key] for key in (*OF_A_ROUND, "min_clients")}
        with suppress(ConfigError, StateError):
            config = RunConfig.parse(setup.config.model_dump(mode="json") | kept)
            return adjusted(setup, config, store.kept_model()[1], progress["number"]), True
    return setup, False


def _policy(setup: Setup, server: ServerConfig, progress: Table) -> Policy:
    config, rounds = setup.config, [number for _, number, _, _ in progress["assignments"]]
    current = rounds.count(progress["number"]) if progress["open"] else 0
    return Policy(
        clients_per_round=config.clients_per_round,
        quorum=setup.quorum,
        deadline_seconds=config.deadline_seconds,
        start_wait_seconds=config.start_wait_seconds,
        idle_seconds=server.limits.idle_seconds,
        # Stragglers may date from settings that allowed more of them.
        slots=max(config.rows_held, current) + len(rounds) - current,
        seed=config.seed,
        max_staleness=config.max_staleness,
        buffer_size=config.buffer_size,
    )


def _create(folder: Path, facts: Table, task: Task, setup: Setup, disk: Disk) -> RunWriter:
    state, validator = ModelState.of(task.model, setup.layout), setup.validator
    blobs = {
        "model": state.to_arrays(),
        **({"frozen": state.frozen_arrays()} if state.frozen else {}),
    }
    # A warm start may never be bettered.
    is_scored = validator and setup.config.report_score and setup.config.weights
    score = validator.score(validator.set_state(state)) if validator and is_scored else -math.inf
    scores = {0: asdict(Scores(0, score if math.isfinite(score) else None))}
    return RunWriter.create(folder, facts | {"scores": scores}, blobs, disk)


def _refuse_other_privacy(earlier: RunConfig, given: RunConfig) -> None:
    """Rounds without noise would void the ledger, and a larger δ would lower it."""
    was, now = (
        f"private with delta {each.privacy.delta}" if each.privacy else "not private"
        for each in (earlier, given)
    )
    if was != now:
        raise StateError(
            f"run {given.name!r} was {was} and is now {now}, which its ledger cannot account "
            "for. Change it back, or use a new run name or state_dir"
        )


def _refuse_another_run(store: RunWriter, wanted: Table, layout: Layout) -> None:
    def identity(settings: Table, tensors: Layout) -> Table:
        described = {key: settings[key] for key in FIXED}
        for spec in tensors.specs:
            described[f"tensor {'='.join(spec.names)}"] = f"{spec.role} {spec.dtype}{spec.shape}"
        return dict(json.loads(json.dumps(described)))

    before = identity(store.settings(), Layout.from_json(store.fact("layout")))
    differences = [
        "{} was {} and is now {}".format(key, *("absent" if x is None else x for x in values))
        for key, values in differing(before, identity(wanted, layout)).items()
    ]
    if differences:
        raise StateError(
            f"run {wanted['name']!r} in {store.folder} cannot resume with other settings: "
            f"{'; '.join(differences[:5])}. Change them back, or use a new run name or state_dir"
        )
