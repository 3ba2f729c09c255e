"""Turns a run's config into the parts that it names, refusing what cannot work."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import load_file

from fedserve.config import RunConfig, ServerConfig
from fedserve.errors import ConfigError
from fedserve.kernels.base import Backend
from fedserve.kernels.devices import choose_backend
from fedserve.rounds.assignments import Policy
from fedserve.rules.base import Rule
from fedserve.rules.registry import default_rule, make_rule
from fedserve.store.blobs import checksum
from fedserve.store.disk import Disk
from fedserve.tasks.registry import load_task
from fedserve.tasks.task import Task
from fedserve.tasks.validation import make_validator
from fedserve.tensors.access import named_tensors
from fedserve.tensors.describe import describe
from fedserve.tensors.layout import Layout

# Settings that may differ when a run resumes. Any other change would make it a different run.
_ADJUSTABLE = {
    "rounds",
    "min_clients",
    "deadline_seconds",
    "start_wait_seconds",
    "keep_checkpoints",
    "report_score",
    "device",
}


@dataclass(frozen=True)
class Embedding:
    """What only a program that embeds the server can give a run; no config or client can."""

    task: Task | None = None
    roster: Mapping[str, int | None] | None = None
    stepped: bool = False
    backend: Backend | None = None
    disk: Disk | None = None


@dataclass(frozen=True)
class Plan:
    config: RunConfig
    layout: Layout
    backend: Backend
    validator: Any
    rule: Rule
    policy: Policy
    training: dict[str, Any]
    """The settings that clients get as `round_.config`."""
    meaning: dict[str, Any]
    """Everything that must stay the same for a stored run to resume."""
    declared_order: list[str]


def make_plan(config: RunConfig, server: ServerConfig, embedding: Embedding) -> tuple[Plan, Any]:
    """The plan, and the initial model."""
    backend = embedding.backend or choose_backend(config.device or server.device, server.threads)
    task = embedding.task or _configured_task(config)
    layout = describe(task.model, frozen=config.frozen, buffers=config.buffers, tied=config.tied)
    training = {**task.config, **config.config}
    validator = make_validator(task, layout, backend, training, config.seed)
    rule_name = config.rule or default_rule(validator)
    rule = make_rule(
        rule_name,
        config.rule_params,
        clients_per_round=config.updates_per_round,
        strict=config.strict,
        validator=validator,
    )
    policy = Policy(
        clients_per_round=config.clients_per_round,
        quorum=_quorum(config, rule_name, rule.min_updates),
        deadline_seconds=config.deadline_seconds,
        start_wait_seconds=config.start_wait_seconds,
        idle_seconds=server.limits.idle_seconds,
        seed=config.seed,
        max_staleness=config.max_staleness,
        buffer_size=config.buffer_size,
    )
    backend.require_room(policy.slots * rule.matrix_copies, layout.float_count)
    meaning = config.model_dump(mode="json", exclude=_ADJUSTABLE)
    meaning.update(rule=rule_name, config=training)
    meaning["task_params"].pop("data_dir", None)  # data may move
    if config.weights:  # so may this file, but it may not change
        meaning["weights"] = f"a file with checksum {checksum(task.model)}"
    order = [] if config.weights else list(named_tensors(task.model))
    plan = Plan(config, layout, backend, validator, rule, policy, training, meaning, order)
    return plan, task.model


def _configured_task(config: RunConfig) -> Task:
    if config.task:
        return load_task(config.task, config.task_params, config.seed)
    if not config.weights:
        raise ConfigError(
            f'run {config.name!r} needs task = "NAME" or weights = "FILE.safetensors"'
        )
    try:
        return Task(model=load_file(config.weights))
    except (OSError, SafetensorError) as error:
        raise ConfigError(
            f"cannot read weights {config.weights} as safetensors: {error}"
        ) from error


def _quorum(config: RunConfig, rule_name: str, bound: int) -> int:
    quorum = config.min_clients or max(config.updates_per_round // 2 + 1, bound)
    most = min(config.clients_per_round, config.updates_per_round)
    if min(quorum, most) < bound:
        setting = "min_clients" if most >= bound else "clients_per_round"
        raise ConfigError(
            f"rule {rule_name!r} needs at least {bound} updates a round, but {setting} is "
            f"{min(quorum, most)}; raise it, or lower rule_params.f"
        )
    return quorum
