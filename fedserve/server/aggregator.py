"""From a closed round to a committed model. It blocks, so it runs off the event loop."""

import copy
import math
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedserve.errors import ConfigError
from fedserve.history import RoundRecord
from fedserve.rounds.assignments import ClosedRound, Entry
from fedserve.rounds.examples import capped_examples
from fedserve.rounds.optimizers import Moments, optimizer_step
from fedserve.rules.base import Outcome, RoundContext
from fedserve.server.offer import Offer
from fedserve.server.plan import Plan
from fedserve.store.blobs import Arrays
from fedserve.store.reader import Checkpoint
from fedserve.store.writer import RunWriter
from fedserve.tensors.state import ModelState


class _Abandoned(Exception):
    """The round leaves the model as it is."""


class _StoredVectors:
    """A rule's memory, read from disk on demand so that cost follows a round's participants."""

    def __init__(self, store: RunWriter, number: int) -> None:
        self._store, self._number = store, number
        self.changed: dict[str, Arrays] = {}

    def get(self, key: str, /) -> NDArray[np.float32] | None:
        blob = self.changed.get(f"rule/{key}") or self._store.blob(f"rule/{key}", self._number)
        return blob["vector"] if blob else None

    def __setitem__(self, key: str, vector: NDArray[np.float32], /) -> None:
        self.changed[f"rule/{key}"] = {"vector": vector}


class Aggregator:
    """After any exception from `finish`, discard this object and load the run from disk again."""

    def __init__(self, plan: Plan, store: RunWriter, memory_budget: int | None) -> None:
        self.plan, self.store = plan, store
        self.damage = store.recover()
        newest = store.checkpoint()
        self.committed_round, self.version = newest.round, newest.version
        self.notes: dict[str, Any] = store.fact("notes")
        _, self.state = store.kept_model()
        self._moments: Moments = store.blob("optimizer", newest.round) or {}
        self.model = Offer(plan.layout.exchanged, self.state.tensors())
        self.frozen = Offer(plan.layout.frozen, self.state.frozen)
        self.rows = plan.backend.row_store(
            plan.policy.slots,
            plan.layout.float_count,
            memory_budget=memory_budget,
            spill_dir=store.folder,
        )

    def close(self) -> None:
        self.rows.close()
        self.store.close()

    def finish(self, closed: ClosedRound, record: RoundRecord, progress: dict[str, Any]) -> None:
        """Commits or abandons the round, durably, and fills in its record."""
        notes = copy.deepcopy(self.notes)
        vectors = _StoredVectors(self.store, self.committed_round)
        try:
            if closed.shortfall:
                raise _Abandoned(closed.shortfall)
            state, moments = self._aggregate(closed, record, notes, vectors)
        except _Abandoned as reason:
            record.status, record.reason = "abandoned", str(reason)
            self.store.abandon(record, progress, notes)
            self.notes = notes
            return
        started = time.perf_counter()
        offer = Offer(self.plan.layout.exchanged, state.tensors())
        blobs = {"model": state.to_arrays(), **vectors.changed}
        staged = self.store.stage(
            closed.number, blobs | ({"optimizer": moments} if moments else {})
        )
        record.model_hash = offer.hash
        record.seconds["commit"] = time.perf_counter() - started
        checkpoint = Checkpoint(closed.number, self.version + 1, notes)
        self.store.commit(record, progress, checkpoint, staged, self.plan.config.keep_checkpoints)
        self.state, self._moments, self.notes = state, moments, notes
        self.model, self.committed_round, self.version = offer, closed.number, checkpoint.version

    def _aggregate(
        self,
        closed: ClosedRound,
        record: RoundRecord,
        notes: dict[str, Any],
        vectors: _StoredVectors,
    ) -> tuple[ModelState, Moments]:
        config, backend, validator = self.plan.config, self.plan.backend, self.plan.validator
        started, validated = time.perf_counter(), validator.seconds if validator else 0.0
        outcome = self._apply_rule(closed, notes, vectors)
        _describe(outcome, closed.entries, record)
        if outcome.update is None:
            raise _Abandoned(outcome.alert or "the rule trusted no update")
        update = backend.to_host(outcome.update)
        if update.shape != self.state.floats.shape or update.dtype != np.float32:
            raise ConfigError(f"rule {record.rule!r} must return a float32 vector like one update")
        step, moments = optimizer_step(
            config.optimizer, self._moments, update, self.plan.layout.parameter_count
        )
        trusted = [entry for row, entry in enumerate(closed.entries) if row not in outcome.excluded]
        state = self.state.stepped(step, _lower_median(trusted or closed.entries))
        if name := state.non_finite_tensor():
            raise _Abandoned(f"the result would overflow in {name!r}")
        if not all(np.isfinite(moment).all() for moment in moments.values()):
            raise _Abandoned("the result would overflow the server optimiser's state")
        if step is not update:  # the rule scored a model that the optimiser then moved
            record.validation_score = None
        if validator and config.report_score and record.validation_score is None:
            record.validation_score = _finite(validator.score(backend.from_host(state.floats)))
        validating = validator.seconds - validated if validator else 0.0
        record.seconds["validation"] = validating
        record.seconds["rule"] = time.perf_counter() - started - validating
        return state, moments

    def _apply_rule(
        self, closed: ClosedRound, notes: dict[str, Any], vectors: _StoredVectors
    ) -> Outcome:
        plan, entries = self.plan, closed.entries
        rows = [self.rows.row(entry.slot) for entry in entries]
        counts = capped_examples([entry.update for entry in entries])
        if plan.config.weighting == "equal" or plan.config.buffer_size:
            counts = [1] * len(entries)
        for row, entry, count in zip(rows, entries, counts, strict=True):
            entry.record.examples = count
            if plan.config.buffer_size and entry.record.staleness:
                row *= np.float32((1 + entry.record.staleness) ** -0.5)
        if plan.validator:
            plan.validator.set_state(self.state)
        context = RoundContext(
            client_ids=[entry.record.client_id for entry in entries],
            examples=np.array(counts, np.float64),
            claimed_examples=np.array([entry.update.examples for entry in entries], np.float64),
            enrolled_examples=[entry.update.enrolled_examples for entry in entries],
            number=closed.number,
            seed=plan.config.seed,
            model=plan.backend.from_host(self.state.floats),
            parameter_count=plan.layout.parameter_count,
            validator=plan.validator,
            vectors=vectors,
            notes=notes,
        )
        return plan.rule.aggregate(plan.backend.matrix(rows), context)


def _lower_median(entries: list[Entry]) -> NDArray[np.int64]:
    """Always a value that some client sent, and an honest one's while most are honest."""
    return np.sort([entry.update.integers for entry in entries], axis=0)[
        (len(entries) - 1) // 2
    ].copy()


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def _describe(outcome: Outcome, entries: list[Entry], record: RoundRecord) -> None:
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
