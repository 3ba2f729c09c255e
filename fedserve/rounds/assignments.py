"""What the round machine is told, keeps and hands back."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fedserve.history import ClientRecord


@dataclass(frozen=True)
class Policy:
    clients_per_round: int
    quorum: int
    deadline_seconds: float
    start_wait_seconds: float
    idle_seconds: float
    seed: int = 0
    max_staleness: int = 0
    buffer_size: int | None = None

    def shortfall(self, updates: int) -> str | None:
        if updates >= self.quorum:
            return None
        return f"{updates} usable updates, but min_clients is {self.quorum}"

    @property
    def slots(self) -> int:
        """The most rows that can be in use at once."""
        if self.buffer_size:
            return self.clients_per_round + self.buffer_size
        return self.clients_per_round * (1 + self.max_staleness)


@dataclass(frozen=True)
class Update:
    """An accepted upload, apart from its floats, which lie in a row."""

    examples: int
    checksum: int
    integers: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    enrolled_examples: int | None = None


@dataclass(eq=False)
class Assignment:
    """One client's right to deliver one update."""

    client_id: str
    round: int
    model_hash: str
    version: int
    """How many rounds had been committed to the model that it starts from."""
    working: bool = False
    """The client has shown that it is on the job, so a late update is worth waiting for."""
    lease: "Lease | None" = None


@dataclass(eq=False)
class Lease:
    """One upload's right to write into one row."""

    assignment: Assignment
    slot: int

    @property
    def valid(self) -> bool:
        return self.assignment.lease is self


@dataclass(frozen=True)
class Entry:
    """An update in a closed round."""

    slot: int
    update: Update
    record: ClientRecord


@dataclass(frozen=True)
class ClosedRound:
    number: int
    entries: list[Entry]
    """Ordered by client id, whatever the order of arrival."""
    records: list[ClientRecord]
    """The entries' records, and those of the clients that delivered nothing."""
    shortfall: str | None
    """Why the round cannot commit, if it missed its quorum."""
