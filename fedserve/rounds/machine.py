"""Every transition of a run's rounds.

    waiting --open--> open --close--> closed --settle--> waiting

A client is given an assignment, leases a row for each attempt to upload, and ends as accepted,
refused, declined, failed or missing. With `max_staleness`, an assignment may outlive its round.
"""

import heapq
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, Literal

from fedserve.errors import UpdateRefused
from fedserve.history import ClientRecord, ClientStatus
from fedserve.rounds.assignments import (
    Assignment,
    ClosedRound,
    Entry,
    Lease,
    Policy,
    Receipt,
    Update,
)
from fedserve.rounds.presence import Presence
from fedserve.rounds.sampling import sample
from fedserve.site_metrics import Evaluation

REMEMBERED_RECEIPTS = 50_000


class RoundMachine:
    def __init__(self, policy: Policy, roster: Collection[str] | None = None) -> None:
        """With a `roster`, rounds draw from it instead of from the clients that are present."""
        self.policy = policy
        self.phase: Literal["waiting", "open", "closed"] = "waiting"
        self.number = 0
        self.revision = 0
        """Rises whenever `progress` or `left_behind` changes."""
        self.presence = Presence(policy.idle_seconds)
        self.barred: Collection[str] = ()
        """Clients that may no longer be selected."""
        self._roster = roster
        self._assignments: dict[str, Assignment] = {}
        self._dropped: dict[str, ClientRecord] = {}
        self._refusals: dict[str, Receipt] = {}  # of those dropped
        self._accepted: dict[str, Entry] = {}  # in order of arrival
        self._departed: set[str] = set()  # of those accepted
        self._evaluations: dict[str, Evaluation] = {}
        self._twins: set[str] = set()
        self.training: str | None = None
        """The latest round's settings, as JSON."""
        self._receipts: OrderedDict[str, Receipt] = OrderedDict()
        self._free_slots = list(range(policy.slots))  # a heap: low rows are reused first
        self._version = 0
        self._model_hash = ""
        self._deadline = 0.0
        self._quorum_since: float | None = None
        self._usual_turnout = policy.clients_per_round

    def progress(self) -> dict[str, Any]:
        """What must survive a restart. Uploads need not: clients keep them and send them again."""
        return {
            "number": self.number,
            "open": self.phase == "open",
            "assignments": [
                [held.client_id, held.round, held.model_hash, held.version]
                for held in self._assignments.values()
            ],
            "answers": [
                [client, record.status, record.reason, self._refusals.get(client)]
                for client, record in self._dropped.items()
            ],
            "evaluations": dict(self._evaluations),
            "training": self.training,
        }

    def restore(
        self,
        progress: Mapping[str, Any],
        receipts: Mapping[str, list[Any]],
        now: float,
        version: int,
        model: str,
    ) -> None:
        """`receipts` are those of closed rounds, oldest first."""
        self.number, self._version, self._model_hash = progress["number"], version, model
        self._deadline = now + self.policy.deadline_seconds
        self._receipts.update((client, Receipt(*fields)) for client, fields in receipts.items())
        for client, number, model_hash, start in progress["assignments"]:
            held = Assignment(client, number, model_hash, start, self._deadline, working=True)
            self._assignments[client] = held
        for client, status, reason, refusal in progress["answers"]:
            self._dropped[client] = ClientRecord(client, status, reason)
            if refusal:
                self._refusals[client] = self._remember(client, Receipt(*refusal))
        self._evaluations = {k: Evaluation(*x) for k, x in progress.get("evaluations", {}).items()}
        self.training = progress.get("training")
        if progress["open"]:
            self.phase = "open"

    def ready_to_open(self, now: float) -> bool:
        """At once if the usual number of clients is there; with just a quorum, after a wait."""
        if self.phase != "waiting":
            return False
        self.presence.expire(now)
        turnout = self._turnout(now)
        if turnout < self.policy.quorum:
            self._quorum_since = None
            return False
        if self._quorum_since is None:
            self._quorum_since = now
        waited = now - self._quorum_since >= self.policy.start_wait_seconds
        return turnout >= self._usual_turnout or waited

    def connected(self, now: float, is_silent: Callable[[str], bool] = lambda _: False) -> int:
        """A client that is training makes no calls, and counts until it is overdue or silent."""
        return self.presence.count(now) + sum(
            now < held.due
            and client not in self._accepted
            and not (self.presence.has(client, now) or is_silent(client))
            for client, held in self._assignments.items()
        )

    def _turnout(self, now: float) -> int:
        away = sum(not self.presence.has(c, now) for c in self._accepted)
        return self.connected(now) + away - sum(self.presence.has(c, now) for c in self.barred)

    def open(
        self,
        now: float,
        version: int,
        model: str,
        weights: Mapping[str, float],
        training: str | None = None,
    ) -> list[str]:
        self.training = training
        self._usual_turnout = min(self._turnout(now), self.policy.clients_per_round)
        self.phase, self._quorum_since = "open", None
        self.number += 1
        self.revision += 1
        self._version, self._model_hash = version, model
        self._deadline = now + self.policy.deadline_seconds
        return self._assign(now, weights)

    def top_up(self, now: float, weights: Mapping[str, float]) -> list[str]:
        """In buffered mode, gives work to idle clients whenever too few are training."""
        if self.phase != "open" or not self.policy.buffer_size:
            return []
        self.presence.expire(now)
        return self._assign(now, weights)

    def _assign(self, now: float, weights: Mapping[str, float]) -> list[str]:
        places, overdue = self.policy.clients_per_round, []
        if self.policy.buffer_size:
            training = [h for h in self._assignments.values() if h.client_id not in self._accepted]
            places -= len(training)
            overdue = [held for held in training if now >= held.due and not held.is_uploading]
        if places + len(overdue) <= 0 or self._buffer_is_full():
            return []
        population = self.presence if self._roster is None else self._roster
        busy, done, barred = self._assignments, self._dropped, self.barred
        idle = (c for c in population if not (c in busy or c in done or c in barred))
        selected = sample(idle, places + len(overdue), self.policy.seed, self.number, weights)
        for held in overdue[: max(0, len(selected) - places)]:
            self.drop(held.client_id, held.round, "missing", "its place went to another client")
        self.revision += len(selected)
        due = now + self.policy.deadline_seconds
        for client in selected:
            self._assignments[client] = Assignment(
                client, self.number, self._model_hash, self._version, due
            )
        return selected

    def assigned(self) -> list[str]:
        return list(self._assignments)

    def awaited(self) -> list[str]:
        return sorted(self._assignments.keys() - self._accepted.keys())

    def work_for(self, client: str) -> Assignment | None:
        return None if client in self._accepted else self._assignments.get(client)

    def note_evaluation(self, client: str, model_hash: str, evaluation: Evaluation) -> None:
        """It counts only from a selected client, and for the open round's model."""
        if self.phase == "open" and self.work_for(client) and model_hash == self._model_hash:
            self._evaluations[client] = evaluation
            self.revision += 1

    def note_departure(self, client: str) -> None:
        if client in self._accepted and client not in self._departed:
            self._departed.add(client)
            self.revision += 1

    def left_behind(self) -> list[Entry]:
        """The accepted updates that nobody would send again after a restart."""
        return [self._accepted[client] for client in sorted(self._departed)]

    def earlier_receipt(self, client: str, number: int, checksum: int) -> Receipt | None:
        """For an upload that was judged before, whose receipt was lost."""
        receipt = self._receipts.get(client)
        return receipt if receipt and receipt[:2] == (number, checksum) else None

    def has_accepted(self, client: str, number: int) -> bool:
        receipt = self._receipts.get(client)
        return bool(receipt and receipt.round == number and not receipt.code)

    def check_due(self, client: str, number: int, model_hash: str) -> None:
        held = self._assignments.get(client)
        if held is None or held.round != number:
            raise UpdateRefused(f"round {number} awaits no update from {client}", "late")
        if client in self._accepted:
            raise UpdateRefused(f"{client} already sent an update for round {number}", "duplicate")
        if held.model_hash != model_hash:
            raise UpdateRefused(f"the update did not start from round {number}'s model", "late")

    def begin_upload(self, client: str) -> Lease:
        """A newer attempt takes the row over from an older one, which may be half dead."""
        held = self._assignments[client]
        held.working = True
        if earlier := held.lease:
            held.lease = Lease(held, earlier.slot, earlier.upload)
        else:
            held.lease = Lease(held, heapq.heappop(self._free_slots))
        return held.lease

    def suspend_upload(self, lease: Lease) -> None:
        """The row is kept for as long as the assignment, so that the upload can resume."""
        if lease.valid:
            lease.is_open = lease.assignment.working = False

    def note_twin(self, client: str) -> None:
        self._twins.add(client)

    def accept(self, lease: Lease, update: Update) -> None:
        held = lease.assignment
        self._accepted[held.client_id] = Entry(held.client_id, lease.slot, update)
        held.lease = None
        self._remember(held.client_id, Receipt(held.round, update.checksum))

    def refuse(self, client: str, receipt: Receipt) -> bool:
        """Like `drop`, for an upload."""
        if dropped := self.drop(client, receipt.round, "refused", receipt.reason):
            self._refusals[client] = self._remember(client, receipt)
        return dropped

    def _remember(self, client: str, receipt: Receipt) -> Receipt:
        self._receipts[client] = receipt
        self._receipts.move_to_end(client)
        if len(self._receipts) > REMEMBERED_RECEIPTS:
            self._receipts.popitem(last=False)
        return receipt

    def drop(self, client: str, number: int, status: ClientStatus, reason: str) -> bool:
        """Ends an assignment that has no accepted update. False if there is none such."""
        held = self.work_for(client)
        if held is None or held.round != number:
            return False
        self._revoke(held)
        del self._assignments[client]
        self._dropped[client] = ClientRecord(client, status, reason)
        self.revision += 1
        return True

    def expel(self, client: str, reason: str, status: ClientStatus = "refused") -> None:
        """Ends a client's assignment, and discards any update that is not in a closed round."""
        self._departed.discard(client)
        self._evaluations.pop(client, None)
        if entry := self._accepted.pop(client, None):
            heapq.heappush(self._free_slots, entry.slot)
        if held := self._assignments.get(client):
            self.drop(client, held.round, status, reason)
            self._receipts.pop(client, None)

    def expel_all(self, reason: str) -> None:
        for client in list(self._assignments):
            self.expel(client, reason, "missing")

    def _revoke(self, held: Assignment) -> None:
        if held.lease:
            heapq.heappush(self._free_slots, held.lease.slot)
            held.lease = None

    def seconds_left(self, now: float) -> float | None:
        return max(0.0, self._deadline - now) if self.phase == "open" else None

    def _buffer_is_full(self) -> bool:
        return len(self._accepted) >= (self.policy.buffer_size or float("inf"))

    def ready_to_close(self, now: float) -> bool:
        """Never just for a quorum: attackers who skip training would fill every round."""
        if self.phase != "open":
            return False
        if now >= self._deadline or self._buffer_is_full():
            return True
        # Earlier rounds' stragglers hold a round up only if it cannot commit without them.
        needs_all = self.policy.buffer_size or len(self._accepted) < self.policy.quorum
        return not any(
            client not in self._accepted
            and now < held.due
            and (needs_all or held.round == self.number)
            for client, held in self._assignments.items()
        )

    def close(self, now: float) -> ClosedRound:
        self.phase = "closed"
        self.revision += 1
        for client in list(self._accepted):  # a full buffer leaves updates for later rounds
            if self.number - self._assignments[client].round > self.policy.max_staleness:
                self.expel(client, "the update grew too stale in the buffer")
        entries, absent, receipts = [], [], self._refusals
        for client in sorted(list(self._accepted)[: self.policy.buffer_size]):
            entry, held = self._accepted.pop(client), self._assignments.pop(client)
            entries.append(replace(entry, staleness=self._version - held.version))
            receipts[client] = Receipt(held.round, entry.update.checksum)
        for client in self.awaited():
            held = self._assignments[client]
            may_join = held.working and self.number - held.round < self.policy.max_staleness
            if may_join:
                absent.append(ClientRecord(client, "pending"))
            else:
                self.drop(client, held.round, "missing", "no update before the round closed")
            if now >= held.due or (held.working and not may_join):
                self.presence.forget(client)
        absent += self._dropped.values()
        self._dropped, self._refusals = {}, {}
        self._departed &= self._accepted.keys()
        evaluations, self._evaluations = self._evaluations, {}
        twins, self._twins = sorted(self._twins), set()
        return ClosedRound(
            self.number, entries, absent, receipts, evaluations, self.training, twins
        )

    def settle(self, closed: ClosedRound) -> None:
        """The closed round is on disk, so its rows may be written again."""
        for entry in closed.entries:
            heapq.heappush(self._free_slots, entry.slot)
        self.phase = "waiting"
