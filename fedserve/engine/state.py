"""What the engine is given, and what it gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fedserve.history import ClientRecord, RoundRecord
from fedserve.kernels.base import Backend, Row, Vector
from fedserve.site_metrics import Evaluation, Metrics
from fedserve.tensors.state import ModelState

Floats32 = NDArray[np.float32]
Blocks = NDArray[np.uint8]
Moments = Mapping[str, Floats32]


class StoredVectors(Protocol):
    def get(self, key: str, /) -> Floats32 | None: ...


@dataclass(frozen=True)
class Resident:
    """What of a state is still on a card, and need not be uploaded again."""

    backend: Backend
    pairs: Sequence[tuple[Any, Any]]
    """An array of the state's, and its copy. Any other array in its place is uploaded."""
    vectors: dict[str, Vector]
    """Copies of stored vectors, with the round's `Result.vectors`. The next round takes them."""


@dataclass(frozen=True)
class EngineState:
    """All that one round hands to the next. A checkpoint holds all of it but `resident`."""

    model: ModelState
    moments: Moments = field(default_factory=dict)
    """The server optimiser's."""
    notes: Mapping[str, Any] = field(default_factory=dict)
    """The rule's small state."""
    vectors: StoredVectors = field(default_factory=dict[str, Floats32])
    """The rule's large state, which may lie on disk. `Result.vectors` has a round's changes."""
    remainder: Blocks | None = None
    """What quantising has left out of the steps so far."""
    resident: Resident | None = field(default=None, compare=False, repr=False)
    """Only saves time. Drop it if `vectors` is to hold anything but what the rounds have set."""


@dataclass(frozen=True)
class Contribution:
    """An update that has passed the checks on its form."""

    client_id: str
    row: Row
    """The engine may overwrite it."""
    integers: NDArray[np.int64]
    examples: int
    """As reported."""
    enrolled_examples: int | None = None
    staleness: int = 0
    metrics: Metrics = field(default_factory=dict)
    step_sum: float = 0.0
    """Of the learning rates with which it applied SCAFFOLD's correction."""


@dataclass(frozen=True)
class Collected:
    """A round that has closed."""

    number: int
    opened_at: float
    closed_at: float
    contributions: Sequence[Contribution]
    """In an order that does not depend on their arrival."""
    absent: Sequence[ClientRecord] = ()
    """The selected clients that have no update in it."""
    seconds: Mapping[str, float] = field(default_factory=dict)
    training: Mapping[str, Any] | None = None
    """The settings that its sites got, if not the run's own."""
    evaluations: Mapping[str, Evaluation] = field(default_factory=dict)

    @property
    def senders(self) -> list[str]:
        """Refused ones too. Under privacy a refusal must not show, so it counts as zeros."""
        refused = (row.client_id for row in self.absent if row.status == "refused")
        return [*(each.client_id for each in self.contributions), *refused]


@dataclass(frozen=True)
class Result:
    record: RoundRecord
    state: EngineState
    """After an abandoned round, only the notes differ from the state before."""
    vectors: Mapping[str, Floats32]
    step: Blocks | None = None
    """In a run that quantises: exactly what was added to the parameters."""
    charged: Sequence[str] = ()
    """Under privacy, the sites that the noisy sum speaks of, whether or not it was committed."""
