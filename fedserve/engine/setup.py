"""Turns a run's config and task into the parts that the stages use, refusing what cannot work."""

import logging
from dataclasses import dataclass
from typing import Any

from fedserve.config import RunConfig
from fedserve.errors import ConfigError
from fedserve.kernels.base import Backend
from fedserve.rules.base import Rule
from fedserve.rules.registry import default_rule, make_rule
from fedserve.tasks.task import Task
from fedserve.tensors.describe import describe
from fedserve.tensors.layout import Layout
from fedserve.tensors.state import ModelState
from fedserve.validation import make_validator, what_would_be_stronger
from fedserve.validation.scorer import Scorer

log = logging.getLogger("fedserve")


@dataclass(frozen=True)
class Setup:
    """What stays the same from round to round."""

    config: RunConfig
    layout: Layout
    backend: Backend
    validator: Scorer | None
    rule: Rule
    rule_name: str
    quorum: int
    """With fewer usable updates, a round is abandoned."""
    training: dict[str, Any]
    """The settings that clients get as `round_.config`."""


def set_up(config: RunConfig, task: Task, backend: Backend, layout: Layout | None = None) -> Setup:
    layout = layout or describe(
        task.model, frozen=config.frozen, buffers=config.buffers, tied=config.tied
    )
    training = {**task.config, **config.config}
    validator = make_validator(task, layout, backend, training, config.seed)
    name = config.rule or default_rule(validator, config.updates_per_round)
    rule = make_rule(
        name,
        config.rule_params,
        clients_per_round=config.updates_per_round,
        strict=config.strict,
        validator=validator,
    )
    if not config.rule:
        stronger = what_would_be_stronger(task, name)
        log.info(
            "the default rule for this task is %s%s", name, f"; {stronger}" if stronger else ""
        )
    quorum = _quorum(config, name, rule)
    if validator and (rule.needs or config.report_score):
        validator.try_out(ModelState.of(task.model, layout), rule.needs)
        rule.prepare(validator)
    backend.require_room(config.rows_held * rule.matrix_copies, layout.float_count)
    return Setup(config, layout, backend, validator, rule, name, quorum, training)


def _quorum(config: RunConfig, name: str, rule: Rule) -> int:
    """By default a majority, and enough for the rule to resist an attacker if the run has them."""
    most = min(config.clients_per_round, config.updates_per_round)
    bound, safe = rule.min_updates, rule.min_to_resist if config.strict else 1
    usual = max(config.updates_per_round // 2 + 1, bound, safe if safe <= most else 1)
    quorum = config.min_clients or usual
    size = "clients_per_round" if most == config.clients_per_round else "buffer_size"
    if min(quorum, most) < bound:
        raise ConfigError(
            f"rule {name!r} needs at least {bound} updates a round, but "
            f"{'min_clients' if most >= bound else size} is {min(quorum, most)}; "
            "raise it, or lower rule_params.f"
        )
    if quorum < safe:
        log.warning(
            "one attacker can take the model over: rule %s needs %d updates a round to resist one, "
            "but %s is %d. Raise it, or give the task validation data, for guard",
            *(name, safe, *(("min_clients", quorum) if safe <= most else (size, most))),
        )
    return quorum
