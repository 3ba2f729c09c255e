"""What a rule is given and what it returns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from fedserve.history import Backdoor
from fedserve.kernels.base import Floats, Indices, UpdateMatrix, Vector
from fedserve.rules.memory import VectorMemory
from fedserve.triggers import Aims, Triggers, Weighted


class Validator(Protocol):
    """The server's held-out data, as rules see it. Models are flat vectors."""

    seconds: float
    """Time spent validating so far."""

    def score(self, model: Vector) -> float:
        """The task's metric, higher being better; -inf if the model's outputs are not finite."""

    def contest(
        self, models: Sequence[Vector], *, racing: bool, seed: int
    ) -> tuple[int, list[float | None]]:
        """The best model (the earliest of equals), and each score, or None if it was cut short."""


@runtime_checkable
class Critic(Validator, Protocol):
    """A validator that also knows the loss."""

    strata: Indices
    """Each held-out example's class or, for other targets, which half of their range it is in."""

    client_examples: int | None
    """How many a typical client holds, if the task says."""

    def loss(self, model: Vector, indices: Indices) -> float:
        """The mean loss over these examples; infinity if it is not finite."""

    def gradient(self, model: Vector, indices: Indices) -> Vector | None:
        """The gradient of that loss, zero for buffers; None if it is not finite."""

    def losses(self, model: Vector, folds: Sequence[Indices]) -> Floats:
        """Each fold's `loss`, with BatchNorm using each batch's statistics, as in training."""

    def slopes(
        self, model: Vector, folds: Sequence[Indices], rows: UpdateMatrix, confusions: bool = False
    ) -> Floats | None:
        """Kinds × folds × rows: how fast each of those losses rises along each row of parameters.

        A classifier's `confusions` are a second kind, blind to a shift of a class's score that all
        examples share. Folds without a finite gradient are left out; None if all are.
        """


@runtime_checkable
class Trainer(Critic, Protocol):
    """One that also knows how clients train."""

    most_examples: int | None
    """How many `train` may be given at once, if they must be read into memory for it."""

    def train(self, model: Vector, indices: Indices, seed: int) -> Vector:
        """The update that a client holding these examples would send."""


class Inspector(Protocol):
    """Triggers on the validation data. Raises `CannotInspect` if the task's code fails."""

    classes: int
    labels: Indices
    trigger_size: int
    greatest_sum: float
    """Of the absolute values of a trigger that a site could put on its own inputs."""

    @property
    def work(self) -> float:
        """So far, in passes of one example forwards and back. Unlike a time, it is repeatable."""

    def smallest_triggers(
        self, model: Vector, classes: Indices, steps: int, examples: int, random: Generator
    ) -> tuple[Floats, Triggers]:
        """For each class, the least sum of absolute changes that converts most others' examples."""

    def examples(self, outside: int | None, count: int, random: Generator) -> Indices:
        """At random, of other classes than this."""

    def scores(self, model: Vector, rows: Indices, triggers: Triggers, carried: Indices) -> Floats:
        """By example and class, summing to zero. Each example carries that trigger; -1 is none."""

    def spreads(self, model: Vector, random: Generator) -> Floats:
        """The standard deviation of each class's score over plain examples."""

    def witness(self, model: Vector, first: Vector, rate: float, random: Generator) -> Vector:
        """`first`, taught to answer as `model` does on the plain validation data."""

    def contrasted(
        self,
        models: Sequence[Weighted],
        aims: Aims,
        start: Triggers,
        steps: int,
        examples: int,
        random: Generator,
    ) -> Triggers:
        """Triggers that raise the weighted sum of the models' scores for their classes."""

    def unlearned(
        self,
        models: Sequence[Weighted],
        aims: Aims,
        known: Triggers,
        step_length: float,
        random: Generator,
    ) -> Vector:
        """The last model without the pull of `known`, or of what `contrasted` makes of its end."""

    def describe(self, model: Vector, trigger: Triggers) -> tuple[str, bytes | None]:
        """In words, and as a PNG if the inputs can be drawn."""


@runtime_checkable
class Inspectable(Protocol):
    def inspector(self) -> Inspector:
        """Raises `CannotInspect`, with the reason, if the model does not suit the search."""


@dataclass
class RoundContext:
    """Everything about a round but its updates. Sequences are in row order."""

    client_ids: Sequence[str]
    examples: Floats
    """Self-reported example counts, already capped."""
    enrolled_examples: Sequence[int | None] | None = None
    """Sizes that the operator vouches for."""
    claimed_examples: Floats | None = None
    """The counts as reported, where `examples` has been made equal. Never a weight."""
    number: int = 1
    seed: int = 0
    model: Vector | None = None
    """The current model, laid out like an update."""
    parameter_count: int | None = None
    """Columns from here on are buffers, such as BatchNorm statistics. None: there are none."""
    validator: Validator | None = None
    training: Mapping[str, Any] = field(default_factory=dict)
    """The settings that the round's sites got."""
    vectors: VectorMemory = field(default_factory=dict[str, NDArray[np.float32]])
    """Kept if the round commits. Set new arrays; never change one in place.

    They are host arrays. `memory.recall` and `memory.keep` take the back end's vectors instead.
    """
    notes: dict[str, Any] = field(default_factory=dict)
    """Small JSON state, changed in place. Kept if the round is abandoned, or the rule switched."""
    rounding: float = 0.0
    """If updates are quantised, about how much noise that adds, as a share of their length."""
    stands_alone: bool = False
    """No round came before and none will follow, so nothing need be remembered."""

    def random(self) -> Generator:
        """Random numbers that depend only on the run's seed and the round."""
        return np.random.default_rng([self.seed % 2**64, self.number])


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
    passed_over: str | None = None
    """Why other rows have no weight, though nothing is wrong with them."""
    standing: Mapping[int, str] = field(default_factory=dict)
    """Row -> a word for how far the rule trusts that client."""
    validation_score: float | None = None
    """The score of the model plus `update` on all of the data, which then needs no second pass."""
    candidates: Mapping[str, float | None] = field(default_factory=dict)
    """Each candidate's validation score; None if it was dropped before a full pass."""
    estimated_attackers: int | None = None
    alert: str | None = None
    """Something the operator must act on."""
    backdoors: Sequence[Backdoor] = ()
    """Those that it found, repaired or blamed a site for. A repair skips the server optimiser."""


class Rule(ABC):
    """A rule holds only its settings. What it remembers lives in the `RoundContext`."""

    name: str

    needs: Literal["validation", "loss", "recipe"] | None = None
    """What the context's validator must be: any `Validator`, a `Critic` or a `Trainer`."""

    matrix_copies = 1
    """How many n×d matrices it holds at once, the updates included."""

    matrices_kept = 0
    """How many of those it keeps between rounds, as a vector of each client."""

    uses_distances = False
    """Whether it reads `squared_distances`, which can then share a pass with other rules."""

    reads_every_row = False
    """Whether its primitives see every value, so that no other check for NaN is needed."""

    remembers_clients = False
    """Whether it keeps a record of each client, so that its rows cannot be groups of them."""

    @property
    def min_updates(self) -> int:
        """The fewest updates for which the rule's guarantee holds."""
        return 1

    @property
    def min_to_resist(self) -> int:
        """The fewest updates among which it resists one attacker, if `min_updates` is too few."""
        return 1

    @abstractmethod
    def aggregate(self, updates: UpdateMatrix, context: RoundContext) -> Outcome: ...

    def prepare(self, validator: Validator) -> None:  # noqa: B027
        """Called once as a run starts, so that the log can say what the rule will not do."""

    def sampling_weights(self, notes: Mapping[str, Any]) -> Mapping[str, float]:
        """Relative chances of being selected, above zero; clients left out have 1."""
        return {}

    def reads(self, n: int, context: RoundContext) -> tuple[list[int], Floats | None]:
        """The trims and the weighted sum it will ask for, so that several rules share one read."""
        return [], None
