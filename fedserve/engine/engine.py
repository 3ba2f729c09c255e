"""Runs the stages, and decides whether the round commits."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fedserve.engine.blame import assign_blame
from fedserve.engine.memory import RoundMemory
from fedserve.engine.optimise import Step, optimise
from fedserve.engine.propose import Proposal, propose
from fedserve.engine.record import round_record
from fedserve.engine.residence import Residence
from fedserve.engine.scaffold import NOT_APPLIED, update_variates
from fedserve.engine.setup import Setup
from fedserve.engine.state import Collected, EngineState, Result
from fedserve.engine.summarise import summarise
from fedserve.engine.verify import Verdict, verify
from fedserve.engine.weigh import Weighed, weigh
from fedserve.errors import device_errors
from fedserve.names import some_of


@dataclass(frozen=True)
class _Attempt:
    proposal: Proposal | None
    verdict: Verdict


@device_errors()
def run_round(setup: Setup, before: EngineState, collected: Collected) -> Result:
    """Raises `TaskError` if the task's own code keeps the round from committing.

    A failure of the card is a `DeviceError`, after which `before` is as good as it was.
    """
    if collected.training is not None:
        setup = replace(setup, training=dict(collected.training))
    residence = Residence(setup, before, collected)
    result = _decide(setup, residence.state, residence.memory, collected)
    step = None if result.step is None else setup.backend.to_host(result.step)
    return replace(result, state=residence.on_host(result.state), step=step)


def _decide(setup: Setup, before: EngineState, memory: RoundMemory, collected: Collected) -> Result:
    """`before`, and the result's state and step, are in the back end's memory."""
    validator = setup.validator
    started, validated = time.perf_counter(), validator.seconds if validator else 0.0
    updates = weigh(setup.config, collected.contributions)
    stand_ins = len(collected.senders) - len(updates) if setup.privacy else 0
    attempt = _attempt(setup, before, memory, collected.number, updates, stand_ins)
    # To try again without a culprit would be a second, different release.
    suspects = () if setup.privacy else collected.contributions
    blame = assign_blame(setup, before, suspects, attempt.verdict.overflows)
    others = [each for each in updates if each.sent.client_id not in blame.culprits]
    if attempt.verdict.failure and blame.culprits and others:  # only their senders lose the round
        attempt = _attempt(setup, before, memory, collected.number, others)
    is_blameless = bool(others or not blame.culprits)
    if attempt.verdict.is_broken and before.moments and is_blameless and not blame.task_error:
        attempt = _without_momentum(setup, before, attempt) or attempt
    if validator:
        validator.take_faults()  # of the further attempts
    proposal, verdict = attempt.proposal, attempt.verdict
    if verdict.failure and blame.task_error:
        raise blame.task_error

    record = round_record(setup.rule_name, collected, updates, proposal, blame.culprits)
    record.withheld = "; ".join(verdict.withheld) or None
    summarise(record, collected.evaluations, setup.config.lower_is_better)
    is_idle = setup.config.scaffold and updates and not any(x.sent.step_sum for x in updates)
    alerts = filter(None, [record.alert, verdict.alert, blame.task_error, is_idle and NOT_APPLIED])
    record.alert = "; ".join(map(str, alerts)) or None
    if proposal:
        validating = validator.seconds - validated if validator else 0.0
        record.seconds["validation"] = validating
        record.seconds["rule"] = time.perf_counter() - started - validating
    state = replace(before, notes=proposal.notes) if proposal else before
    charged = collected.senders if setup.privacy and proposal else []
    if verdict.failure or not proposal:
        at_fault = f"; at fault: {some_of(sorted(blame.culprits))}" if blame.culprits else ""
        record.status, record.reason = "abandoned", f"{verdict.failure}{at_fault}"
        for backdoor in record.backdoors:
            backdoor.repaired = False
        memory.discard_changes()
        return Result(record, state, {}, None, charged)
    record.validation_score = verdict.score
    state = replace(state, model=verdict.model, moments=verdict.moments)
    if quantised := verdict.quantised:
        state = replace(state, remainder=quantised.remainder)
    if setup.config.scaffold:
        update_variates(setup, memory, proposal)
    step = quantised.codes if quantised else None
    return Result(record, state, memory.changes(), step, charged)


def _attempt(
    setup: Setup,
    before: EngineState,
    memory: RoundMemory,
    number: int,
    updates: Sequence[Weighed],
    stand_ins: int = 0,
) -> _Attempt:
    if len(updates) + stand_ins < setup.quorum:
        shortfall = f"{len(updates)} usable updates, but min_clients is {setup.quorum}"
        return _Attempt(None, Verdict(before.model, before.moments, failure=shortfall))
    return _judged(setup, before, propose(setup, before, memory, number, updates))


def _judged(setup: Setup, before: EngineState, proposal: Proposal) -> _Attempt:
    if proposal.update is None:
        reason = proposal.outcome.alert or "the rule used no update"
        return _Attempt(proposal, Verdict(before.model, before.moments, failure=reason))
    parameters, xp = setup.layout.parameter_count, setup.backend.xp
    if any(backdoor.repaired for backdoor in proposal.outcome.backdoors):
        step = Step(proposal.update, {})  # scaling would spoil a repair, and momentum undo it
    else:
        step = optimise(setup.config.optimizer, before.moments, proposal.update, parameters, xp)
    return _Attempt(proposal, verify(setup, before, proposal, step))


def _without_momentum(setup: Setup, before: EngineState, failed: _Attempt) -> _Attempt | None:
    """An earlier round's update lives on in the moments, and would else break every later round."""
    assert failed.proposal
    attempt = _judged(setup, replace(before, moments={}), failed.proposal)
    if attempt.verdict.failure:
        return None
    note = "the optimiser's momentum, and it starts afresh: it would break the model"
    withheld = (note, *attempt.verdict.withheld)
    return replace(attempt, verdict=replace(attempt.verdict, withheld=withheld))
