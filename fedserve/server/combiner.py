"""From a round's updates to the next model: rule, optimiser and checks, with no I/O."""

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedserve.errors import ConfigError
from fedserve.history import RoundRecord
from fedserve.kernels.base import Vector
from fedserve.rounds.assignments import Entry
from fedserve.rounds.examples import capped_examples
from fedserve.rounds.optimizers import Moments, optimizer_step
from fedserve.rules.base import Outcome, RoundContext, VectorMemory
from fedserve.server.plan import Plan
from fedserve.tensors.state import ModelState


class Abandoned(Exception):
    """The round leaves the model as it is."""


def combine(
    plan: Plan,
    state: ModelState,
    moments: Moments,
    entries: Sequence[Entry],
    rows: Sequence[Vector],
    record: RoundRecord,
    notes: dict[str, Any],
    vectors: VectorMemory,
) -> tuple[ModelState, Moments]:
    """Fills in `record` and the entries' records, and lets the rule change its memory."""
    config, backend, validator = plan.config, plan.backend, plan.validator
    started, validated = time.perf_counter(), validator.seconds if validator else 0.0
    if validator:
        validator.set_state(state)
    context = RoundContext(
        client_ids=[entry.record.client_id for entry in entries],
        examples=_weigh(plan, entries, rows),
        claimed_examples=np.array([entry.update.examples for entry in entries], np.float64),
        enrolled_examples=[entry.update.enrolled_examples for entry in entries],
        number=record.number,
        seed=config.seed,
        model=backend.from_host(state.floats),
        parameter_count=plan.layout.parameter_count,
        validator=validator,
        vectors=vectors,
        notes=notes,
    )
    outcome = plan.rule.aggregate(backend.matrix(rows), context)
    _describe(outcome, entries, record)
    if outcome.update is None:
        raise Abandoned(outcome.alert or "the rule trusted no update")
    update = backend.to_host(outcome.update)
    if update.shape != state.floats.shape or update.dtype != np.float32:
        raise ConfigError(f"rule {record.rule!r} must return a float32 vector like one update")

    step, moments = optimizer_step(config.optimizer, moments, update, plan.layout.parameter_count)
    trusted = [entry for row, entry in enumerate(entries) if row not in outcome.excluded]
    state = state.stepped(step, _lower_median(trusted or entries))
    if name := state.non_finite_tensor():
        raise Abandoned(f"the result would overflow in {name!r}")
    if not all(np.isfinite(moment).all() for moment in moments.values()):
        raise Abandoned("the result would overflow the server optimiser's state")

    if step is not update:  # the rule scored a model that the optimiser then moved
        record.validation_score = None
    if validator and config.report_score and record.validation_score is None:
        record.validation_score = _finite(validator.score(backend.from_host(state.floats)))
    validating = validator.seconds - validated if validator else 0.0
    record.seconds["validation"] = validating
    record.seconds["rule"] = time.perf_counter() - started - validating
    return state, moments


def _weigh(plan: Plan, entries: Sequence[Entry], rows: Sequence[Vector]) -> NDArray[np.float64]:
    """The example counts to use. In buffered mode, stale rows are scaled down instead (FedBuff)."""
    counts = capped_examples([entry.update for entry in entries])
    if plan.config.weighting == "equal" or plan.config.buffer_size:
        counts = [1] * len(entries)
    for row, entry, count in zip(rows, entries, counts, strict=True):
        entry.record.examples = count
        if plan.config.buffer_size and entry.record.staleness:
            row *= np.float32((1 + entry.record.staleness) ** -0.5)
    return np.array(counts, np.float64)


def _lower_median(entries: Sequence[Entry]) -> NDArray[np.int64]:
    """Always a value that some client sent, and an honest one's while most are honest."""
    ordered = np.sort([entry.update.integers for entry in entries], axis=0)
    return ordered[(len(entries) - 1) // 2].copy()


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def _describe(outcome: Outcome, entries: Sequence[Entry], record: RoundRecord) -> None:
    record.chosen, record.alert = outcome.chosen, outcome.alert
    record.validation_score = _finite(outcome.validation_score)
    record.candidates = {name: _finite(score) for name, score in outcome.candidates.items()}
    if outcome.estimated_attackers is not None:
        record.estimated_attackers = int(outcome.estimated_attackers)
    for row, entry in enumerate(entries):
        entry.record.weight = None if outcome.weights is None else _finite(outcome.weights[row])
        entry.record.score = None if outcome.scores is None else _finite(outcome.scores[row])
        entry.record.reason = outcome.excluded.get(row)
        entry.record.standing = outcome.standing.get(row)
