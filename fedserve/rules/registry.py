"""Builds a rule from its name and parameters."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from fedserve import plugins
from fedserve.errors import ConfigError, unknown_choice
from fedserve.rules.arc import AdaptiveClipping
from fedserve.rules.base import Critic, Rule, Trainer, Validator
from fedserve.rules.bucketing import Bucketing
from fedserve.rules.ensemble import DEFAULT_MEMBERS, Ensemble
from fedserve.rules.nnm import NearestNeighbourMixing
from fedserve.rules.parameters import flag, whole

log = logging.getLogger("fedserve")

BUILT_IN = {
    "fedavg": "fedserve.rules.fedavg:FedAvg",
    "median": "fedserve.rules.median:Median",
    "trimmed-mean": "fedserve.rules.trimmed_mean:TrimmedMean",
    "krum": "fedserve.rules.krum:Krum",
    "multi-krum": "fedserve.rules.krum:MultiKrum",
    "foolsgold": "fedserve.rules.foolsgold:FoolsGold",
    "ensemble": "fedserve.rules.ensemble:Ensemble",
    "guard": "fedserve.rules.guard.rule:Guard",
    "bulyan": "fedserve.rules.bulyan:Bulyan",
    "geometric-median": "fedserve.rules.geometric_median:GeometricMedian",
    "centered-clipping": "fedserve.rules.clipping:CenteredClipping",
    "clipped-mean": "fedserve.rules.clipping:ClippedMean",
    "screen-each": "fedserve.rules.screen_each:ScreenEach",
    "screened-mean": "fedserve.rules.screened_mean:ScreenedMean",
    "fltrust": "fedserve.rules.fltrust:FLTrust",
    "cge": "fedserve.rules.cge:ComparativeElimination",
    "mean-around-median": "fedserve.rules.mean_around_median:MeanAroundMedian",
}
PRE_STEPS = ("arc", "bucketing", "nnm")
"""Parameters that put a step before any rule, in the order in which the steps run."""


def default_rule(validator: Validator | None, updates: int) -> str:
    """The strongest rule that the task's validation data allows."""
    if validator is None:
        return "screened-mean" if updates > 1 else "median"  # one update has none to be compared to
    return "guard" if isinstance(validator, Critic) else "ensemble"


def default_f(updates: int) -> int:
    """A fifth of the updates. Never zero, which would turn the robust rules into the plain mean."""
    return max(1, updates // 5)


def make_rule(
    name: str,
    params: Mapping[str, Any] | None = None,
    *,
    clients_per_round: int,
    strict: bool = True,
    validator: Validator | None = None,
) -> Rule:
    """Every rule accepts `f` and `PRE_STEPS`. `f` and `strict` reach those that name them."""
    if not isinstance(name, str):
        raise unknown_choice("rule", name, BUILT_IN)
    factory = plugins.load("rule", name, BUILT_IN)
    if not callable(factory):
        raise ConfigError(f"rule {name!r} must be a subclass of fedserve.rules.base.Rule")
    given = dict(params or {})
    f = given.pop("f", None)
    f = default_f(clients_per_round) if f is None else whole("f", f)
    clipping = flag("arc", given.pop("arc", False))
    group_size = whole("bucketing", given.pop("bucketing", 1), least=1)
    mixing = flag("nnm", given.pop("nnm", False))
    if factory is Ensemble:
        members = given.get("members", DEFAULT_MEMBERS)
        rows = -(-clients_per_round // group_size)
        given["members"] = _members(members, f, rows, strict, validator)
    rule = _construct(name, factory, given, {"f": f, "strict": flag("strict", strict)})
    _check_needs(rule, validator)
    if mixing:
        rule = NearestNeighbourMixing(rule, f=f, strict=strict)
    if group_size > 1:
        rule = Bucketing(rule, size=group_size, f=f, strict=strict)
    return AdaptiveClipping(rule, f=f, strict=strict) if clipping else rule


def _construct(
    name: str, factory: Callable[..., Any], given: dict[str, Any], shared: dict[str, Any]
) -> Rule:
    rule = factory(**plugins.arguments("rule", name, factory, given, shared, ("f", *PRE_STEPS)))
    if not isinstance(rule, Rule):
        raise ConfigError(f"rule {name!r} must be a subclass of fedserve.rules.base.Rule")
    if not hasattr(rule, "name"):
        rule.name = name
    return rule


def _check_needs(rule: Rule, validator: Validator | None) -> None:
    if rule.needs == "recipe" and not isinstance(validator, Trainer):
        raise ConfigError(
            f"rule {rule.name!r} needs validation data and the clients' training recipe: "
            "serve a task that sets `validation`, `train` and, unless it classifies, `loss`"
        )
    if rule.needs == "loss" and not isinstance(validator, Critic):
        raise ConfigError(
            f"rule {rule.name!r} needs validation data and its loss: serve a task with a torch "
            "Module that sets `validation` and, unless it classifies, a differentiable `loss`"
        )
    if rule.needs == "validation" and validator is None:
        raise ConfigError(
            f"rule {rule.name!r} needs validation data: "
            "serve a task that sets `validation` or `evaluate`"
        )


def _members(
    specs: Any, f: int, clients_per_round: int, strict: bool, validator: Validator | None
) -> dict[str, Rule]:
    """Label -> rule. A member is a name, or a table of `rule` and that rule's parameters."""
    if not isinstance(specs, list | tuple) or not specs:
        raise ConfigError(f"members must be a list of one or more rules, not {specs!r}")
    members: dict[str, Rule] = {}
    for position, spec in enumerate(specs, start=1):
        params = dict(spec) if isinstance(spec, Mapping) else {"rule": spec}
        if "rule" not in params:
            raise ConfigError(f'ensemble member {position} needs a name, as in rule = "krum"')
        member = make_rule(
            params.pop("rule"),
            {"f": f, **params},
            clients_per_round=clients_per_round,
            strict=strict,
            validator=validator,
        )
        if member.min_updates <= clients_per_round:
            members[f"{member.name}#{position}" if member.name in members else member.name] = member
        elif validator is not None:  # without one, the ensemble itself is about to be refused
            log.warning(
                "the ensemble leaves out %s: it needs %d updates a round and the run has %d",
                *(member.name, member.min_updates, clients_per_round),
            )
    if not members:
        raise ConfigError(f"no ensemble member can run on {clients_per_round} updates a round")
    return members
