"""A loaded run's model, rows and store. It blocks, so it works off the event loop."""

import json
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fedserve.engine.engine import run_round
from fedserve.engine.setup import Setup
from fedserve.engine.state import Collected, Contribution, EngineState, Floats32, Result
from fedserve.history import RoundRecord
from fedserve.rounds.assignments import ClosedRound, Entry, Policy, Update
from fedserve.rounds.machine import REMEMBERED_RECEIPTS, RoundMachine
from fedserve.runs.download import Downloadable
from fedserve.store.blobs import DamagedFile
from fedserve.store.database import disk_errors
from fedserve.store.reader import Checkpoint
from fedserve.store.retention import Retention
from fedserve.store.writer import Closing, RunWriter
from fedserve.tensors.state import Arrays
from fedserve.wire import federation_pb2 as pb
from fedserve.wire.chunks import as_bytes
from fedserve.wire.layouts import to_messages


class _VectorsOnDisk:
    """A rule's memory, read on demand so that cost follows a round's participants."""

    def __init__(self, store: RunWriter, number: int) -> None:
        self._store, self._number = store, number

    def get(self, key: str, /) -> Floats32 | None:
        with disk_errors(self._store.folder):
            blob = self._store.blob(f"rule/{key}", self._number)
        return blob["vector"] if blob else None


class Committer:
    """After any exception from `finish`, discard this object and load the run from disk again."""

    def __init__(
        self,
        setup: Setup,
        policy: Policy,
        store: RunWriter,
        declared_order: Sequence[str],
        memory_budget: int | None,
    ) -> None:
        self.setup = setup
        self._policy, self._store = policy, store
        self.damage = store.recover()
        newest = store.checkpoint()
        self.version = newest.version
        self.stored_state: str = store.fact("state")
        self._state = EngineState(
            store.kept_model()[1],
            store.blob("optimizer", newest.round) or {},
            store.fact("notes"),
            _VectorsOnDisk(store, newest.round),
        )
        self.model = Downloadable(setup.layout.exchanged, self._state.model.tensors())
        self.frozen = Downloadable(setup.layout.frozen, self._state.model.frozen)
        self.description = pb.DescribeResponse(
            tensors=to_messages(setup.layout),
            layout_hash=setup.layout.hash,
            frozen_hash=self.frozen.hash if setup.layout.frozen else "",
            update_dtype=setup.config.transfer,
            config_json=json.dumps(setup.training),
            declared_order=declared_order,
        ).SerializeToString()
        self.rows = setup.backend.row_store(
            policy.slots,
            setup.layout.float_count,
            memory_budget=memory_budget,
            spill_dir=store.folder,
        )
        self._held: dict[str, list[Any]] = {}

    def close(self) -> None:
        self.rows.close()
        self._store.close()

    def sampling_weights(self) -> Mapping[str, float]:
        return self.setup.rule.sampling_weights(self._state.notes)

    def restored_machine(self, roster: Mapping[str, int | None] | None) -> RoundMachine:
        """As it was last saved, with the updates that are held for clients that left."""
        machine, progress = RoundMachine(self._policy, roster), self._store.fact("progress")
        receipts = self._store.receipts(REMEMBERED_RECEIPTS)
        machine.restore(progress, receipts, time.monotonic(), self.version, self.model.hash)
        for client, (name, examples, checksum, enrolled) in progress["held"].items():
            lease = machine.begin_upload(client)
            with suppress(DamagedFile):
                arrays = self._store.held.read(name)
                self.rows.write(lease.slot, 0, as_bytes(arrays["floats"]))
                machine.accept(lease, Update(examples, checksum, arrays["integers"], enrolled))
                machine.note_departure(client)
                self._held[client] = progress["held"][client]
            machine.drop(client, lease.assignment.round, "missing", "its stored update was lost")
        self._store.held.keep_only([fields[0] for fields in self._held.values()])
        return machine

    def save_state(self, state: str) -> None:
        with disk_errors(self._store.folder):
            self._store.set_facts(state=state)

    def save_progress(self, progress: dict[str, Any], to_hold: Sequence[Entry]) -> None:
        with disk_errors(self._store.folder):
            self._store.save_progress({**progress, "held": self._hold(to_hold)})

    def _hold(self, entries: Sequence[Entry]) -> dict[str, list[Any]]:
        earlier, self._held = self._held, {}
        for entry in entries:
            update, fields = entry.update, earlier.get(entry.client_id)
            if not fields or fields[2] != update.checksum:
                floats = self.setup.backend.to_host(self.rows.row(entry.slot))
                name = self._store.held.write({"floats": floats, "integers": update.integers})
                fields = [name, update.examples, update.checksum, update.enrolled_examples]
            self._held[entry.client_id] = fields
        return self._held

    def finish(
        self,
        closed: ClosedRound,
        progress: dict[str, Any],
        to_hold: Sequence[Entry],
        opened_at: float,
        seconds: Mapping[str, float],
    ) -> RoundRecord:
        """Commits or abandons the round, durably."""
        sent = list(map(self._contribution, closed.entries))
        collected = Collected(closed.number, opened_at, time.time(), sent, closed.absent, seconds)
        result = run_round(self.setup, self._state, collected)
        with disk_errors(self._store.folder):
            progress = {**progress, "held": self._hold(to_hold)}
            closing = Closing(result.record, progress, closed.receipts)
            if result.record.status == "committed":
                self._commit(result, closing)
            else:
                self._store.abandon(closing, result.state.notes)
                self._state = result.state
            self._store.held.keep_only([fields[0] for fields in self._held.values()])
        return result.record

    def _contribution(self, entry: Entry) -> Contribution:
        update = entry.update
        return Contribution(
            entry.client_id,
            self.rows.row(entry.slot),
            update.integers,
            update.examples,
            update.enrolled_examples,
            entry.staleness,
        )

    def _commit(self, result: Result, closing: Closing) -> None:
        started, record, state = time.perf_counter(), result.record, result.state
        model = Downloadable(self.setup.layout.exchanged, state.model.tensors())
        blobs: dict[str, Arrays] = {"model": state.model.to_arrays()}
        blobs |= {f"rule/{key}": {"vector": vector} for key, vector in result.vectors.items()}
        if state.moments or self._state.moments:
            blobs["optimizer"] = state.moments
        staged = self._store.stage(record.number, blobs)
        record.model_hash = model.hash
        record.seconds["commit"] = time.perf_counter() - started
        checkpoint = Checkpoint(record.number, self.version + 1, dict(state.notes))
        config = self.setup.config
        retention = Retention(config.keep_checkpoints, config.keep_milestones)
        self._store.commit(closing, checkpoint, staged, retention)
        self._state = replace(state, vectors=_VectorsOnDisk(self._store, record.number))
        self.model, self.version = model, checkpoint.version
