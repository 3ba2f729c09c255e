"""Opens a run's folder: creates it, or checks that it is still the same run."""

import json
import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fedserve.config import RunConfig, ServerConfig
from fedserve.engine.setup import Setup, set_up
from fedserve.errors import ConfigError, StateError
from fedserve.kernels.devices import choose_backend
from fedserve.rounds.assignments import Policy
from fedserve.rounds.machine import RoundMachine
from fedserve.rules.registry import default_f
from fedserve.runs.committer import Committer
from fedserve.runs.embedding import Embedding
from fedserve.store.blobs import checksum
from fedserve.store.database import disk_errors
from fedserve.store.directory import DATABASE, run_folder
from fedserve.store.disk import Disk
from fedserve.store.writer import RunWriter
from fedserve.tasks.registry import load_task
from fedserve.tasks.task import Task
from fedserve.tensors.arrays import as_numpy
from fedserve.tensors.files import read_weights
from fedserve.tensors.layout import Layout
from fedserve.tensors.named import named_tensors
from fedserve.tensors.state import ModelState

log = logging.getLogger("fedserve")

# Settings that may differ when a run resumes. Any other change would make it a different run.
_ADJUSTABLE = {
    "rounds",
    "min_clients",
    "deadline_seconds",
    "start_wait_seconds",
    "keep_checkpoints",
    "keep_milestones",
    "report_score",
    "device",
}


def open_run(
    config: RunConfig, server: ServerConfig, origin: str, embedding: Embedding
) -> tuple[RoundMachine, Committer]:
    """A refusal changes no file."""
    folder, disk = run_folder(server.state_dir, config.name), embedding.disk or Disk()
    backend = embedding.backend or choose_backend(config.device or server.device, server.threads)
    facts: dict[str, Any] = {"config": config.model_dump(mode="json"), "origin": origin}
    with ExitStack() as on_error:
        store = None
        if (folder / DATABASE).exists():
            store = on_error.enter_context(RunWriter(folder, disk))
        config = _with_f(_with_rule(config, store), store)
        task, layout, weights = _initial(config, embedding, store)
        setup = set_up(config, task, backend, layout)
        policy = _policy(setup, server)
        meaning = _meaning(setup, weights)
        order = [] if weights else list(named_tensors(task.model))
        with disk_errors(folder):
            if store is None:
                facts |= {"meaning": meaning, "layout": setup.layout.to_json(), "state": "running"}
                store = on_error.enter_context(_create(folder, facts, task, setup.layout, disk))
            elif differences := _differences(store, meaning, setup.layout):
                raise StateError(
                    f"run {config.name!r} in {folder} cannot resume with other settings: "
                    f"{'; '.join(differences)}. "
                    "Change them back, or use a new run name or state_dir"
                )
            del task
            budget = server.memory_budget_mb
            committer = Committer(setup, policy, store, order, budget and budget << 20)
            machine = committer.restored_machine(embedding.roster)
            store.set_facts(config=facts["config"], origin=origin)
        on_error.pop_all()
    return machine, committer


def _with_rule(config: RunConfig, store: RunWriter | None) -> RunConfig:
    """A run that has never been given a rule keeps the default that it began with."""
    if config.rule or not store or store.fact("config")["rule"]:
        return config
    return config.model_copy(update={"rule": store.fact("meaning")["rule"]})


def _with_f(config: RunConfig, store: RunWriter | None) -> RunConfig:
    """A run that has never been given an f keeps the one that it began with."""
    if config.rule_params.get("f") is not None:
        return config
    f = default_f(config.updates_per_round)
    if store and store.fact("config")["rule_params"].get("f") is None:
        f = store.fact("meaning")["rule_params"]["f"]
    return config.model_copy(update={"rule_params": {**config.rule_params, "f": f}})


def _initial(
    config: RunConfig, embedding: Embedding, store: RunWriter | None
) -> tuple[Task, Layout | None, str | None]:
    """The task; its layout, if it has no model to show one; and what identifies `weights`."""
    if embedding.task:
        return embedding.task, None, None
    if config.task:
        return load_task(config.task, config.task_params, config.seed), None, None
    if not config.weights:
        raise ConfigError(
            f'run {config.name!r} needs task = "NAME" or weights = "FILE.safetensors"'
        )
    if store and _began_with(config.weights, store):
        log.info("resuming from the state directory; %s is not read again", config.weights)
        layout = Layout.from_json(store.fact("layout"))
        return Task(model={}), layout, store.fact("meaning")["weights"]
    model = read_weights(config.weights)
    digest = checksum({name: as_numpy(tensor) for name, tensor in model.items()})
    return Task(model), None, f"a file with checksum {digest}"


def _began_with(weights: Path, store: RunWriter) -> bool:
    """The file may be gone, or an export may have replaced it. Only another one is a change."""
    earlier = store.fact("config")["weights"]
    return bool(earlier) and (Path(earlier).name == weights.name or not weights.exists())


def _policy(setup: Setup, server: ServerConfig) -> Policy:
    config = setup.config
    return Policy(
        clients_per_round=config.clients_per_round,
        quorum=setup.quorum,
        deadline_seconds=config.deadline_seconds,
        start_wait_seconds=config.start_wait_seconds,
        idle_seconds=server.limits.idle_seconds,
        slots=config.rows_held,
        seed=config.seed,
        max_staleness=config.max_staleness,
        buffer_size=config.buffer_size,
    )


def _meaning(setup: Setup, weights: str | None) -> dict[str, Any]:
    """Everything that must stay the same for a stored run to resume."""
    meaning = setup.config.model_dump(mode="json", exclude=_ADJUSTABLE)
    meaning.update(rule=setup.rule_name, config=setup.training, weights=weights)
    meaning["task_params"].pop("data_dir", None)  # data may move
    meaning["rule_params"].pop("backdoors", None)  # guard's search may be turned on and off
    return meaning


def _create(
    folder: Path, facts: dict[str, Any], task: Task, layout: Layout, disk: Disk
) -> RunWriter:
    state = ModelState.of(task.model, layout)
    blobs = {
        "model": state.to_arrays(),
        **({"frozen": state.frozen_arrays()} if state.frozen else {}),
    }
    return RunWriter.create(folder, facts, blobs, disk)


def _differences(store: RunWriter, meaning: dict[str, Any], layout: Layout) -> list[str]:
    # A setting that the stored run does not mention did not exist yet, and so had its default.
    stored = _flat(RunConfig().model_dump(mode="json")) | _flat(store.fact("meaning"))
    before = {key: value for key, value in stored.items() if key.split(".")[0] in meaning}
    after = _flat(json.loads(json.dumps(meaning)))
    for described, tensors in ((before, Layout.from_json(store.fact("layout"))), (after, layout)):
        for spec in tensors.specs:
            described[f"tensor {'='.join(spec.names)}"] = f"{spec.role} {spec.dtype}{spec.shape}"
    return [
        f"{key} was {before.get(key, 'absent')} and is now {after.get(key, 'absent')}"
        for key in sorted(before.keys() | after.keys())
        if before.get(key) != after.get(key)
    ][:5]


def _flat(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= (
            _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat
