"""What the round machine is told, keeps and hands back."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedserve.history import ClientRecord
from fedserve.site_metrics import Evaluation, Metrics


@dataclass(frozen=True)
class Policy:
    clients_per_round: int
    quorum: int
    deadline_seconds: float
    start_wait_seconds: float
    idle_seconds: float
    slots: int
    """The rows that there are: one for every update that can be there at once."""
    seed: int = 0
    max_staleness: int = 0
    buffer_size: int | None = None


@dataclass(frozen=True)
class Update:
    """An accepted upload, apart from its floats, which lie in a row."""

    examples: int
    checksum: int
    integers: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    enrolled_examples: int | None = None
    metrics: Metrics = field(default_factory=dict)
    step_sum: float = 0.0


class Receipt(NamedTuple):
    """What a client was told of an upload, and will be told again if it asks again."""

    round: int
    checksum: int
    code: str = ""
    """Empty if the update was accepted."""
    reason: str = ""


@dataclass(eq=False)
class Assignment:
    """One client's right to deliver one update."""

    client_id: str
    round: int
    model_hash: str
    version: int
    """How many rounds had been committed to the model that it starts from."""
    due: float = 0.0
    """From then on no round waits for it, though it may still join one."""
    working: bool = False
    """The client has shown that it is on the job, so a late update is worth waiting for."""
    lease: "Lease | None" = None

    @property
    def is_uploading(self) -> bool:
        return bool(self.lease and self.lease.is_open)


@dataclass(eq=False)
class Lease:
    """One upload's right to write into one row."""

    assignment: Assignment
    slot: int
    upload: Any = None
    """What has arrived. It outlasts a broken stream, and passes to the lease of the next."""
    is_open: bool = True

    @property
    def valid(self) -> bool:
        return self.assignment.lease is self


@dataclass(frozen=True)
class Entry:
    """An accepted update, and its row."""

    client_id: str
    slot: int
    update: Update
    staleness: int = 0


@dataclass(frozen=True)
class ClosedRound:
    number: int
    entries: list[Entry]
    """Ordered by client id, whatever the order of arrival."""
    absent: list[ClientRecord]
    """The clients that delivered nothing."""
    receipts: dict[str, Receipt]
    """Those that the round makes final."""
    evaluations: dict[str, Evaluation]
    training: str | None
    """The settings that it was opened with, as JSON."""
    twins: list[str] = field(default_factory=list)
    """The ids that two processes were seen to use."""
