"""What a rule is given and what it returns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fedserve.kernels.base import Floats, UpdateMatrix, Vector


class Validator(Protocol):
    """The server's held-out data, as rules see it. Models are flat vectors."""

    seconds: float
    """Time spent validating so far."""

    def score(self, model: Vector) -> float:
        """The task's metric, higher being better; -inf if the model's outputs are not finite."""


class VectorMemory(Protocol):
    """Vectors that a rule keeps between rounds. Only those set in a round are written to disk."""

    def get(self, key: str, /) -> NDArray[np.float32] | None: ...

    def __setitem__(self, key: str, vector: NDArray[np.float32], /) -> None: ...


@dataclass
class RoundContext:
    """Everything about a round but its updates. Sequences are in row order."""

    client_ids: Sequence[str]
    examples: Floats
    """Self-reported example counts, already capped."""
    enrolled_examples: Sequence[int | None] | None = None
    """Sizes that the operator vouches for."""
    number: int = 1
    seed: int = 0
    model: Vector | None = None
    """The current model, laid out like an update."""
    parameter_count: int | None = None
    """Columns from here on are buffers, such as BatchNorm statistics. None: there are none."""
    validator: Validator | None = None
    vectors: VectorMemory = field(default_factory=dict)
    """Kept if the round commits. Set new arrays; never change one in place."""
    notes: dict[str, Any] = field(default_factory=dict)
    """Small JSON state, changed in place. Kept whenever the rule returns."""


@dataclass
class Outcome:
    update: Vector | None
    """None when no update could be trusted: the round is abandoned, and `alert` says why."""
    chosen: str
    """The rule whose result this is; for an ensemble, the winning member."""
    weights: Sequence[float] | Floats | None = None
    scores: Sequence[float] | Floats | None = None
    excluded: Mapping[int, str] = field(default_factory=dict)
    """Row -> why the rule left it out."""
    standing: Mapping[int, str] = field(default_factory=dict)
    """Row -> a word for how far the rule trusts that client."""
    validation_score: float | None = None
    candidates: Mapping[str, float | None] = field(default_factory=dict)
    """Each candidate's validation score; None if it was dropped before a full pass."""
    estimated_attackers: int | None = None
    alert: str | None = None
    """Something the operator must act on."""


class Rule(ABC):
    """A rule holds only its settings. What it remembers lives in the `RoundContext`."""

    name: str

    @property
    def min_updates(self) -> int:
        """The fewest updates for which the rule's guarantee holds."""
        return 1

    @abstractmethod
    def aggregate(self, updates: UpdateMatrix, context: RoundContext) -> Outcome: ...

    def sampling_weights(self, notes: Mapping[str, Any]) -> Mapping[str, float]:
        """Relative chances of being selected, above zero; clients left out have 1."""
        return {}
