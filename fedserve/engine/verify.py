"""The last stage, and the only one that sees the whole next model, integers included.

A rule that validates has judged its own update, on the old integers. Whatever else would enter the
model is judged here, and the score on record is that of the model that comes out.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType
from typing import NamedTuple

import numpy as np

from fedserve.engine.optimise import Step
from fedserve.engine.propose import Proposal
from fedserve.engine.quantise import Quantised, quantise
from fedserve.engine.setup import Setup
from fedserve.engine.state import EngineState, Moments
from fedserve.kernels.base import Vector, same_values
from fedserve.names import some_of
from fedserve.tensors.layout import TensorSpec
from fedserve.tensors.state import ModelState

_MOST_INTEGER_TRIALS = 16  # each is a pass over the validation data, which a site can cause
_GRAVE_LOSS = 0.05  # of the score; honest integers, such as zero points, cost a little by chance


@dataclass(frozen=True)
class Verdict:
    model: ModelState
    moments: Moments
    score: float | None = None
    failure: str | None = None
    """Why the model must not be committed."""
    overflows: bool = False
    fails_task: bool = False
    withheld: tuple[str, ...] = ()
    alert: str | None = None
    quantised: Quantised | None = None

    @property
    def is_broken(self) -> bool:
        return self.overflows or self.fails_task


class _HeldBack(NamedTuple):
    account: str
    is_grave: bool


class _Candidate:
    def __init__(self, setup: Setup, model: ModelState, quantised: Quantised | None = None) -> None:
        self._validator, self.model, self.quantised = setup.validator, model, quantised

    @cached_property
    def score(self) -> float | None:
        """None if the task's code fails on it."""
        assert self._validator
        return self._validator.checked_score(self._validator.set_state(self.model))

    @property
    def is_scored(self) -> bool:
        return "score" in vars(self)

    @property
    def rank(self) -> tuple[bool, float]:
        return self.score is not None, self.score or 0.0

    def __str__(self) -> str:
        return "no score" if self.score is None else f"{self.score:.4g}"


def verify(setup: Setup, before: EngineState, proposal: Proposal, step: Step) -> Verdict:
    # Under privacy, a single step is mostly noise, and only momentum averages that out.
    update, judging = proposal.update, setup.rule.needs is not None and not setup.config.privacy
    assert update is not None
    moments, withheld, alert, xp = step.moments, [], None, setup.backend.xp
    if step.change is update:
        candidate = _rules_own(setup, before, proposal, update)
    else:
        candidate = _after(setup, before, step.change)
    failure = overflow(candidate.model, moments, xp)
    if judging and step.change is not update:
        own = _rules_own(setup, before, proposal, update)
        if harm := failure or _harm_of_step(setup, before.model, candidate, own, step, update):
            withheld.append(f"the optimiser's step, and it starts afresh: {harm}")
            candidate, moments, failure = own, {}, overflow(own.model, {}, xp)
    if failure:
        return Verdict(before.model, before.moments, failure=failure, overflows=True)

    candidate, held = _with_integers(setup, candidate, proposal, judging)
    if held:
        withheld.append(held.account)
        alert = f"not applied: {held.account}" if held.is_grave else None
    verdict = Verdict(
        candidate.model,
        moments,
        withheld=tuple(withheld),
        alert=alert,
        quantised=candidate.quantised,
    )
    if _same_model(candidate.model, before.model):
        return replace(
            verdict, failure="; ".join(withheld) or "the updates leave the model as it is"
        )
    if not (candidate.is_scored or (setup.validator and setup.config.report_score)):
        return verdict
    if candidate.score is None:
        return replace(verdict, failure="the task's code fails on the result", fails_task=True)
    return replace(verdict, score=candidate.score if math.isfinite(candidate.score) else None)


def overflow(model: ModelState, moments: Moments, xp: ModuleType) -> str | None:
    if name := model.non_finite_tensor(xp):
        return f"the result would overflow in {name!r}"
    if not all(xp.isfinite(moment).all() for moment in moments.values()):
        return "the result would overflow the server optimiser's state"
    return None


def _after(setup: Setup, before: EngineState, change: Vector) -> _Candidate:
    backend = setup.backend
    if not (bits := setup.config.code_bits):
        return _Candidate(setup, before.model.stepped(change, backend.xp))
    quantised = quantise(backend, bits, before.remainder, change, setup.layout.parameter_count)
    return _Candidate(setup, before.model.stepped(quantised.change, backend.xp), quantised)


def _rules_own(setup: Setup, before: EngineState, proposal: Proposal, update: Vector) -> _Candidate:
    """With the rule's score, unless the model differs from the plain sum that the rule saw."""
    candidate, score = _after(setup, before, update), proposal.outcome.validation_score
    if score is not None and not (candidate.quantised or candidate.model.doubles):
        buffers = slice(setup.layout.parameter_count, None)
        with np.errstate(over="ignore"):
            plain = before.model.floats[buffers] + update[buffers]
        if same_values(candidate.model.floats[buffers], plain):
            candidate.score = float(score)
    return candidate


def _harm_of_step(
    setup: Setup,
    before: ModelState,
    stepped: _Candidate,
    own: _Candidate,
    step: Step,
    update: Vector,
) -> str | None:
    """A step may gain less than the rule's own update only by being shorter, and may not lose."""
    if stepped.rank >= own.rank:
        return None
    lengths = setup.backend.matrix([step.change, update])
    shorter = lengths.squared_norms[0] < lengths.squared_norms[1]
    if shorter and stepped.rank >= _Candidate(setup, before).rank:
        return None
    return f"it would give {stepped}, and the rule's own update gives {own}"


def _with_integers(
    setup: Setup, candidate: _Candidate, proposal: Proposal, judging: bool
) -> tuple[_Candidate, _HeldBack | None]:
    """Takes the new integer tensors; if `judging`, only those that do not lower the score."""
    values, current = proposal.integers, candidate.model.integers
    changed = [s for s, span in setup.layout.integers if (values[span] != current[span]).any()]
    if counters := [spec for spec in changed if spec.counts_batches]:
        candidate.model = candidate.model.with_integers(values, counters)  # the score stands
    others = [spec for spec in changed if not spec.counts_batches]
    groups, held, worst = [others] if others else [], list[TensorSpec](), None
    for _ in range(_MOST_INTEGER_TRIALS):
        if not groups:
            break
        group = groups.pop()
        trial = _Candidate(setup, candidate.model.with_integers(values, group), candidate.quantised)
        if not judging or trial.rank >= candidate.rank:
            candidate = trial
            continue
        worst = worst or trial
        if len(group) > 1:
            groups += [group[len(group) // 2 :], group[: len(group) // 2]]
        else:
            held += group
    if not (held := held + [spec for group in groups for spec in group]):
        return candidate, None
    assert worst
    account = (
        f"the new values of {some_of([repr(spec.name) for spec in held])}, from "
        f"{some_of(_senders(setup, proposal, candidate.model, held))}: "
        f"they would give {worst} instead of {candidate}"
    )
    bearable = (candidate.score or 0.0) - _GRAVE_LOSS * abs(candidate.score or 0.0)
    return candidate, _HeldBack(account, worst.score is None or worst.score < bearable)


def _senders(
    setup: Setup, proposal: Proposal, model: ModelState, specs: Sequence[TensorSpec]
) -> list[str]:
    """The clients that asked for any of these tensors' changes."""
    asked, wanted = proposal.integers != model.integers, set(specs)
    for spec, span in setup.layout.integers:
        asked[span] &= spec in wanted
    sent = [each.sent for each in proposal.updates]
    return [each.client_id for each in sent if (each.integers == proposal.integers)[asked].any()]


def _same_model(first: ModelState, second: ModelState) -> bool:
    return (
        same_values(first.floats, second.floats)
        and same_values(first.integers, second.integers)
        and all(same_values(values, second.doubles[name]) for name, values in first.doubles.items())
    )
