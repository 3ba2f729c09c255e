"""Turns a run's config and task into the parts that the stages use, refusing what cannot work."""

import copy
import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from fedserve.config import RunConfig
from fedserve.engine.privatise import explain, require_private
from fedserve.errors import ConfigError, TaskError, device_errors
from fedserve.kernels.base import Backend
from fedserve.names import error_line, some_of
from fedserve.privacy.accounting import Mechanism
from fedserve.rules.base import Rule
from fedserve.rules.registry import default_f, default_rule, make_rule
from fedserve.tasks.task import Task
from fedserve.tensors.describe import describe
from fedserve.tensors.layout import Layout
from fedserve.tensors.state import ModelState
from fedserve.validation import make_validator, what_would_be_stronger
from fedserve.validation.local import local_tensors, personal_tensors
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
    """The settings that clients get as `round_.config`, unless the task has a schedule."""
    task: Task
    """Without its model and data."""
    noise_seed: int | None = None
    """Makes a private run repeatable, and no longer private."""

    @property
    def privacy(self) -> Mechanism | None:
        return Mechanism.of(self.config)

    @property
    def f(self) -> int:
        f = self.config.rule_params.get("f")
        return default_f(self.config.updates_per_round) if f is None else int(f)

    @property
    def rows_kept(self) -> int:
        """The vectors of single clients that may stay on a card between rounds."""
        return self.config.rows_held * (self.rule.matrices_kept + self.config.scaffold)

    @property
    def rows_needed(self) -> int:
        """The most at once. SCAFFOLD holds each site's new variate beside its old one."""
        return self.config.rows_held * (self.rule.matrix_copies + 2 * self.config.scaffold)

    def training_in(self, number: int) -> dict[str, Any]:
        """Raises `TaskError` if the task's schedule fails."""
        if self.task.schedule is None:
            return self.training
        try:
            scheduled = self.task.schedule(number, copy.deepcopy(self.training))
            if not isinstance(scheduled, Mapping):
                raise TypeError(f"it must return a dict, not {type(scheduled).__name__}")
            text = json.dumps(dict(scheduled), allow_nan=False, default=lambda x: x.tolist())
        except Exception as error:
            cause = error_line(error)
            raise TaskError(f"the task's `schedule` fails for round {number}: {cause}") from error
        return dict(json.loads(text))


def layout_of(task: Task, config: RunConfig) -> Layout:
    return describe(
        task.model,
        frozen=config.frozen,
        buffers=config.buffers,
        tied=config.tied,
        local=config.local,
    )


def set_up(
    config: RunConfig, task: Task, backend: Backend, layout: Layout | None = None, number: int = 1
) -> Setup:
    """`number` is that of the next round."""
    layout = layout or layout_of(task, config)
    validator = make_validator(task, layout, backend, config.config, config.seed)
    if local := list(local_tensors(task.model, layout)):
        log.info("each site keeps its own %s", some_of(local))
    personal = personal_tensors(task, layout) if validator else []
    name = config.rule or _default_rule(config, None if personal else validator)
    rule, quorum = _rule_and_quorum(config, name, validator)
    if personal:
        validator = validator if rule.needs else None
        outcome = f"{name} may misjudge updates" if rule.needs else "it validates nothing"
        log.warning("only the sites train %s, so the server lacks it, and %s", personal[0], outcome)
    if not config.rule:
        stronger = None if personal or config.privacy else what_would_be_stronger(task, name)
        log.info(
            "the default rule for this task is %s%s", name, f"; {stronger}" if stronger else ""
        )
    hooks = Task(None, config=task.config, schedule=task.schedule, on_round=task.on_round)
    training = {**task.config, **config.config}
    setup = Setup(config, layout, backend, validator, rule, name, quorum, training, hooks)
    _try_out(setup, lambda: ModelState.of(task.model, layout), number)
    if mechanism := setup.privacy:
        explain(mechanism, config, layout)
    backend.require_room(setup.rows_needed, layout.float_count)
    return setup


def adjusted(setup: Setup, config: RunConfig, model: ModelState, number: int) -> Setup:
    """With other settings for the same task. Raises `FedserveError` if they cannot work."""
    name = config.rule or setup.rule_name
    rule, quorum = _rule_and_quorum(config, name, setup.validator)
    training = {**setup.task.config, **config.config}
    changed = replace(
        setup, config=config, rule=rule, rule_name=name, quorum=quorum, training=training
    )
    _try_out(changed, lambda: model, number)
    more = changed.rows_needed - setup.config.rows_held - setup.rows_kept
    setup.backend.require_room(max(0, more), setup.layout.float_count)
    return changed


def _default_rule(config: RunConfig, validator: Scorer | None) -> str:
    if config.privacy:
        return "screen-each" if validator else "fedavg"
    return default_rule(validator, config.updates_per_round)


def _rule_and_quorum(config: RunConfig, name: str, validator: Scorer | None) -> tuple[Rule, int]:
    rule = make_rule(
        name,
        config.rule_params,
        clients_per_round=config.updates_per_round,
        strict=config.strict,
        validator=validator,
    )
    if config.privacy:
        require_private(rule, name)
    return rule, _quorum(config, name, rule)


@device_errors()
def _try_out(setup: Setup, model: Callable[[], ModelState], number: int) -> None:
    config, validator = setup.config, setup.validator
    training = setup.training_in(number)
    for name, target in config.tracking:
        if target and find_spec(name) is None:
            raise ConfigError(f'tracking.{name} needs its package: pip install "fedserve[{name}]"')
    if config.early_stop_rounds and validator and not (config.best_by or config.report_score):
        raise ConfigError("early_stop_rounds needs report_score, or a site metric in best_by")
    if (mechanism := setup.privacy) and not mechanism.allows_round_after(0):
        raise ConfigError("privacy: one round with this noise_multiplier costs more than epsilon")
    if mechanism and config.early_stop_rounds and not validator:
        raise ConfigError(
            "early_stop_rounds would void the privacy guarantee: with no validation data, the "
            "sites' metrics would end the run, without noise"
        )
    if validator and (setup.rule.needs or config.report_score):
        # A warm-up may begin with a rate of zero, at which `train` would seem to be broken.
        validator.set_training({**training, **setup.training})
        validator.try_out(model(), setup.rule.needs)
        setup.rule.prepare(validator)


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
