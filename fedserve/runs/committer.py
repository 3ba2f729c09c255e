"""A loaded run's model, rows and store. It blocks, so it works off the event loop."""

import json
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fedserve.engine.engine import run_round
from fedserve.engine.scaffold import correction
from fedserve.engine.setup import Setup
from fedserve.engine.state import Collected, Contribution, EngineState, Floats32, Result
from fedserve.errors import StateError
from fedserve.history import RUN_STOPPED, Change, RoundRecord
from fedserve.names import some_of
from fedserve.privacy.ledger import Ledger, Spending
from fedserve.rounds.assignments import ClosedRound, Entry, Policy, Update
from fedserve.rounds.machine import REMEMBERED_RECEIPTS, RoundMachine
from fedserve.runs.download import Downloadable, OfferedModel
from fedserve.runs.final_evaluation import FinalEvaluation
from fedserve.store.best import Best, Scores, best_of
from fedserve.store.blobs import DamagedFile
from fedserve.store.database import disk_errors
from fedserve.store.reader import SPENT, Checkpoint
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
        self.round = newest.round
        """That of the current model."""
        self.scores = store.scores()
        self.ledger = Ledger(setup.privacy, store.spending()) if setup.privacy else None
        self.state = EngineState(
            store.kept_model()[1],
            store.blob("optimizer", newest.round) or {},
            store.fact("notes"),
            _VectorsOnDisk(store, newest.round),
            (store.blob("remainder", newest.round) or {}).get("blocks"),
        )
        self.model = OfferedModel(self.state.model)
        self.frozen = Downloadable(setup.layout.frozen, self.state.model.frozen)
        self.description = pb.DescribeResponse(
            tensors=to_messages(setup.layout),
            layout_hash=setup.layout.hash,
            frozen_hash=self.frozen.hash if setup.layout.frozen else "",
            update_dtype=setup.config.update_dtype,
            code_bits=setup.config.code_bits,
            config_json=json.dumps(setup.training),
            declared_order=declared_order,
            local=setup.layout.local,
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
        return self.setup.rule.sampling_weights(self.state.notes)

    def training_in(self, number: int) -> str:
        return json.dumps(self.setup.training_in(number))

    def correction(self, client: str) -> Floats32:
        return correction(self.state.vectors, client, self.setup.layout.parameter_count)

    def final_evaluation(self, latest_number: int) -> FinalEvaluation:
        last = None
        with suppress(StateError):  # a damaged record has been reported
            last = next(iter(self._store.history_before(None, 1)), None)
        return FinalEvaluation(last, latest_number, self.model.hash)

    def save_evaluation(self, record: RoundRecord) -> None:
        with disk_errors(self._store.folder):
            scores = self._with_evaluation(record)
            record.epsilon = self.ledger.worst_epsilon() if self.ledger else None
            self._store.put_evaluation(record, {"scores": _stored(scores)})
        self.scores = scores

    def _with_evaluation(self, record: RoundRecord) -> dict[int, Scores]:
        """Fewer sites than a round needs may not decide which model is the best."""
        config, quorum = self.setup.config, self.setup.quorum
        medians = {
            name: record.metrics[name]
            for name, detail in record.metric_details.items()
            if detail.sites >= quorum
            and (detail.source == "evaluate" or name == config.best_by)
            and not self.ledger  # no noise covers them
        }
        own = self.scores[self.round]
        return self.scores | {self.round: replace(own, sites=own.sites | medians)}

    def restored_machine(self, roster: Mapping[str, int | None] | None) -> RoundMachine:
        """As it was last saved, with the updates that are held for clients that left."""
        machine, progress = RoundMachine(self._policy, roster), self._store.fact("progress")
        receipts = self._store.receipts(REMEMBERED_RECEIPTS)
        machine.restore(progress, receipts, time.monotonic(), self.version, self.model.hash)
        for client, (name, examples, checksum, *details) in progress["held"].items():
            lease = machine.begin_upload(client)
            with suppress(DamagedFile):
                arrays = self._store.held.read(name)
                self.rows.write(lease.slot, 0, as_bytes(arrays["floats"]))
                machine.accept(lease, Update(examples, checksum, arrays["integers"], *details))
                machine.note_departure(client)
                self._held[client] = progress["held"][client]
            machine.drop(client, lease.assignment.round, "missing", "its stored update was lost")
        self._store.held.keep_only([fields[0] for fields in self._held.values()])
        if self.ledger:  # whose budget the config may have cut since the round opened
            machine.barred = self.ledger.exhausted
            for client in self.ledger.exhausted.intersection(machine.assigned()):
                machine.expel(client, "its privacy budget is spent", "missing")
        return machine

    def save_state(self, state: str) -> None:
        with disk_errors(self._store.folder):
            self._store.set_facts(state=state)

    def save_progress(self, progress: dict[str, Any], to_hold: Sequence[Entry]) -> None:
        with disk_errors(self._store.folder):
            self._store.save_progress({**progress, "held": self._hold(to_hold)})

    def _hold(self, entries: Sequence[Entry]) -> dict[str, list[Any]]:
        earlier, self._held, backend = self._held, {}, self.setup.backend
        for entry in entries:
            update, fields = entry.update, earlier.get(entry.client_id)
            if not fields or fields[2] != update.checksum:
                floats = backend.to_host(backend.vector_of(self.rows.row(entry.slot)))
                name = self._store.held.write({"floats": floats, "integers": update.integers})
                fields = [
                    name,
                    update.examples,
                    update.checksum,
                    update.enrolled_examples,
                    update.metrics,
                    update.step_sum,
                ]
            self._held[entry.client_id] = fields
        return self._held

    def finish(
        self,
        closed: ClosedRound,
        progress: dict[str, Any],
        to_hold: Sequence[Entry],
        opened_at: float,
        seconds: Mapping[str, float],
        is_stopped: bool,
    ) -> RoundRecord:
        """Commits or abandons the round, durably."""
        sent = list(map(self._contribution, closed.entries))
        training = json.loads(closed.training) if closed.training else self.setup.training
        times = opened_at, time.time()
        collected = Collected(
            closed.number, *times, sent, closed.absent, seconds, training, closed.evaluations
        )
        result = self._play(collected)
        record = result.record
        record.config, record.evaluated_round = training, self.round
        if is_stopped:
            record.reason = RUN_STOPPED
        self._warn_of_absent_metric(record)
        if closed.twins:
            twins = some_of(closed.twins)
            record.add_alert(f"two processes sent updates as {twins}; give each its own id")
        with disk_errors(self._store.folder):
            record.changes = [Change(**fields) for fields in self._store.fact("changes")]
            scores = self._with_evaluation(record)
            if record.status == "committed":
                scores[record.number] = Scores(self.version + 1, record.validation_score)
            progress = {**progress, "held": self._hold(to_hold)}
            facts: dict[str, Any] = {
                "scores": _stored(scores),
                **({"changes": []} if record.changes else {}),
            }
            spent = self._charges(result)
            facts |= _as_facts(spent)
            closing = Closing(record, progress, closed.receipts, facts)
            if record.status == "committed":
                self._commit(result, closing, best_of(scores, self.setup.config))
            else:
                self._store.abandon(closing, result.state.notes)
                self.state = result.state
            if self.ledger:
                self.ledger.enter(spent)
            self.scores = {number: scores[number] for number in self._store.kept_rounds()}
            self._store.held.keep_only([fields[0] for fields in self._held.values()])
        return result.record

    def _play(self, collected: Collected) -> Result:
        try:
            return run_round(self.setup, self.state, collected)
        except Exception:
            # A noisy model may be the cause, and the CPU may now try again with new noise.
            if self.ledger and not self.setup.backend.is_host:
                spent = self.ledger.after_round(collected.senders)
                with disk_errors(self._store.folder):
                    self._store.set_facts(**_as_facts(spent))
            raise

    def _charges(self, result: Result) -> dict[str, Spending]:
        """Also notes them in the record. They are synced in the transaction that closes it."""
        if (ledger := self.ledger) is None:
            return {}
        spent = ledger.after_round(result.charged)
        result.record.epsilon = ledger.worst_epsilon(spent)
        for row in result.record.clients:
            row.epsilon = ledger.epsilon(spent[row.client_id]) if row.client_id in spent else None
        return spent

    def _warn_of_absent_metric(self, record: RoundRecord) -> None:
        wanted = self.setup.config.best_by
        if wanted and record.status == "committed" and wanted not in record.metrics:
            reported = some_of(sorted(record.metrics)) or "none"
            record.add_alert(
                f"best_by is {wanted!r}, but the metrics that most sites report are: {reported}"
            )

    def _contribution(self, entry: Entry) -> Contribution:
        update = entry.update
        return Contribution(
            entry.client_id,
            self.rows.row(entry.slot),
            update.integers,
            update.examples,
            update.enrolled_examples,
            entry.staleness,
            update.metrics,
            update.step_sum,
        )

    def _commit(self, result: Result, closing: Closing, best: Best | None) -> None:
        started, record, state = time.perf_counter(), result.record, result.state
        model = self.model.followed_by(state.model, result.step)
        blobs: dict[str, Arrays] = {"model": state.model.to_arrays()}
        blobs |= {f"rule/{key}": {"vector": vector} for key, vector in result.vectors.items()}
        if state.moments or self.state.moments:
            blobs["optimizer"] = state.moments
        if state.remainder is not None:
            blobs["remainder"] = {"blocks": state.remainder}
        staged = self._store.stage(record.number, blobs)
        record.model_hash = model.hash
        record.seconds["commit"] = time.perf_counter() - started
        checkpoint = Checkpoint(record.number, self.version + 1, dict(state.notes))
        config = self.setup.config
        retention = Retention(
            config.keep_checkpoints, config.keep_milestones, best.round if best else None
        )
        self._store.commit(closing, checkpoint, staged, retention)
        self.state = replace(state, vectors=_VectorsOnDisk(self._store, record.number))
        self.model, self.version, self.round = model, checkpoint.version, record.number


def _as_facts(spent: Mapping[str, Spending]) -> dict[str, Any]:
    return {SPENT + client: spending for client, spending in spent.items()}


def _stored(scores: Mapping[int, Scores]) -> dict[int, Any]:
    return {number: vars(each) for number, each in scores.items()}
