"""From a closed round to a committed model. It blocks, so it runs off the event loop."""

import copy
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedserve.history import RoundRecord
from fedserve.rounds.assignments import ClosedRound
from fedserve.rounds.optimizers import Moments
from fedserve.server.combiner import Abandoned, combine
from fedserve.server.offer import Offer
from fedserve.server.plan import Plan
from fedserve.store.blobs import Arrays
from fedserve.store.reader import Checkpoint
from fedserve.store.writer import RunWriter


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
                raise Abandoned(closed.shortfall)
            rows = [self.rows.row(entry.slot) for entry in closed.entries]
            state, moments = combine(
                self.plan, self.state, self._moments, closed.entries, rows, record, notes, vectors
            )
        except Abandoned as reason:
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
