"""Every transition of a run's rounds.

    waiting --open--> open --close--> closed --settle--> waiting

A client is given an assignment, leases a row for each attempt to upload, and ends as accepted,
refused, declined or missing. With `max_staleness`, an assignment may outlive its round.
"""

import heapq
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any, Literal

from fedserve.errors import UpdateRefused
from fedserve.history import ClientRecord, ClientStatus
from fedserve.rounds.assignments import Assignment, ClosedRound, Entry, Lease, Policy, Update
from fedserve.rounds.presence import Presence
from fedserve.rounds.sampling import sample

_REMEMBERED_RECEIPTS = 50_000


class RoundMachine:
    def __init__(self, policy: Policy, roster: Collection[str] | None = None) -> None:
        """With a `roster`, rounds draw from it instead of from the clients that are present."""
        self.policy = policy
        self.phase: Literal["waiting", "open", "closed"] = "waiting"
        self.number = 0
        self.presence = Presence(policy.idle_seconds)
        self._roster = roster
        self._assignments: dict[str, Assignment] = {}
        self._dropped: dict[str, ClientRecord] = {}
        self._accepted: dict[str, Entry] = {}  # in order of arrival
        self._receipts: OrderedDict[str, tuple[int, int]] = OrderedDict()
        self._free_slots = list(range(policy.slots))  # a heap: low rows are reused first
        self._version = 0
        self._model_hash = ""
        self._deadline = 0.0
        self._quorum_since: float | None = None
        self._usual_turnout = policy.clients_per_round

    def snapshot(self) -> dict[str, Any]:
        """What must survive a restart. Uploads need not: clients keep them and send them again."""
        return {
            "number": self.number,
            "open": self.phase == "open",
            "assignments": [
                [held.client_id, held.round, held.model_hash, held.version]
                for held in self._assignments.values()
            ],
        }

    def restore(self, snapshot: Mapping[str, Any], now: float, version: int, model: str) -> None:
        self.number, self._version, self._model_hash = snapshot["number"], version, model
        for fields in snapshot["assignments"]:
            held = self._assignments[fields[0]] = Assignment(*fields)
            held.working = True
        if snapshot["open"]:
            self.phase, self._deadline = "open", now + self.policy.deadline_seconds

    def ready_to_open(self, now: float) -> bool:
        """At once if the usual number of clients is there; with just a quorum, after a wait."""
        if self.phase != "waiting":
            return False
        self.presence.expire(now)
        turnout = self._turnout()
        if turnout < self.policy.quorum:
            self._quorum_since = None
            return False
        if self._quorum_since is None:
            self._quorum_since = now
        waited = now - self._quorum_since >= self.policy.start_wait_seconds
        return turnout >= self._usual_turnout or waited

    def _turnout(self) -> int:
        return len(self.presence) + sum(client not in self.presence for client in self._assignments)

    def open(self, now: float, version: int, model: str, weights: Mapping[str, float]) -> list[str]:
        self._usual_turnout = min(self._turnout(), self.policy.clients_per_round)
        self.phase, self._quorum_since = "open", None
        self.number += 1
        self._version, self._model_hash = version, model
        self._deadline = now + self.policy.deadline_seconds
        return self._assign(weights)

    def top_up(self, now: float, weights: Mapping[str, float]) -> list[str]:
        """In buffered mode, gives work to idle clients whenever too few are training."""
        if self.phase != "open" or not self.policy.buffer_size:
            return []
        self.presence.expire(now)
        return self._assign(weights)

    def _assign(self, weights: Mapping[str, float]) -> list[str]:
        count = self.policy.clients_per_round
        if self.policy.buffer_size:
            count -= len(self._assignments) - len(self._accepted)
        if count <= 0 or self._buffer_is_full():
            return []
        population = self.presence if self._roster is None else self._roster
        idle = (c for c in population if c not in self._assignments and c not in self._dropped)
        selected = sample(idle, count, self.policy.seed, self.number, weights)
        for client in selected:
            self._assignments[client] = Assignment(
                client, self.number, self._model_hash, self._version
            )
        return selected

    def awaited(self) -> list[str]:
        return sorted(self._assignments.keys() - self._accepted.keys())

    def work_for(self, client: str) -> Assignment | None:
        return None if client in self._accepted else self._assignments.get(client)

    def is_repeat(self, client: str, number: int, checksum: int) -> bool:
        """Whether this very update was accepted before, and only its receipt was lost."""
        return self._receipts.get(client) == (number, checksum)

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
        held.lease = Lease(held, held.lease.slot if held.lease else heapq.heappop(self._free_slots))
        return held.lease

    def abort_upload(self, lease: Lease) -> None:
        if lease.valid:
            self._revoke(lease.assignment)
            lease.assignment.working = False

    def accept(self, lease: Lease, update: Update) -> None:
        held = lease.assignment
        record = ClientRecord(held.client_id, "accepted", reported_examples=update.examples)
        self._accepted[held.client_id] = Entry(lease.slot, update, record)
        held.lease = None
        self._receipts[held.client_id] = (held.round, update.checksum)
        self._receipts.move_to_end(held.client_id)
        if len(self._receipts) > _REMEMBERED_RECEIPTS:
            self._receipts.popitem(last=False)

    def drop(self, client: str, number: int, status: ClientStatus, reason: str) -> bool:
        """Ends an assignment that has no accepted update. False if there is none such."""
        held = self.work_for(client)
        if held is None or held.round != number:
            return False
        self._revoke(held)
        del self._assignments[client]
        self._dropped[client] = ClientRecord(client, status, reason)
        return True

    def expel(self, client: str, reason: str) -> None:
        """Ends a client's assignment, and discards any update that is not in a closed round."""
        if entry := self._accepted.pop(client, None):
            heapq.heappush(self._free_slots, entry.slot)
        if held := self._assignments.get(client):
            self.drop(client, held.round, "refused", reason)
            self._receipts.pop(client, None)

    def expel_all(self, reason: str) -> None:
        for client in list(self._assignments):
            self.expel(client, reason)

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
            client not in self._accepted and (needs_all or held.round == self.number)
            for client, held in self._assignments.items()
        )

    def close(self, now: float) -> ClosedRound:
        self.phase = "closed"
        for client in list(self._accepted):  # a full buffer leaves updates for later rounds
            if self.number - self._assignments[client].round > self.policy.max_staleness:
                self.expel(client, "the update grew too stale in the buffer")
        entries = []
        for client in sorted(list(self._accepted)[: self.policy.buffer_size]):
            entry = self._accepted.pop(client)
            entry.record.staleness = self._version - self._assignments.pop(client).version
            entries.append(entry)
        records = [entry.record for entry in entries]
        for client in self.awaited():
            held = self._assignments[client]
            if held.working and self.number - held.round < self.policy.max_staleness:
                records.append(ClientRecord(client, "pending"))
                continue
            self.drop(client, held.round, "missing", "no update before the round closed")
            if held.working or now >= self._deadline:
                self.presence.forget(client)
        records += self._dropped.values()
        self._dropped = {}
        records.sort(key=lambda record: record.client_id)
        return ClosedRound(self.number, entries, records, self.policy.shortfall(len(entries)))

    def settle(self, closed: ClosedRound) -> None:
        """The closed round is on disk, so its rows may be written again."""
        for entry in closed.entries:
            heapq.heappush(self._free_slots, entry.slot)
        self.phase = "waiting"
