"""A scorer's classifier, run on validation examples that carry triggers."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator

from fedserve.kernels.base import Indices, Vector
from fedserve.validation.batches import Batch
from fedserve.validation.metric import plain_outputs
from fedserve.validation.slopes import LossScorer
from fedserve.validation.triggers.spaces import Space

_USUAL_EXAMPLES = 96
_LARGE_INPUT, _CPU_BATCH = 500, 32
_OVERHEAD = 24
"""A pass costs as much as this many examples, however few it has."""


class Marked(NamedTuple):
    """Example `rows[i]` carries row i of `mix @ triggers`."""

    rows: Indices
    mix: torch.Tensor
    triggers: torch.Tensor


def marked(rows: Indices, triggers: torch.Tensor, carried: Indices | None = None) -> Marked:
    """Each example carries the trigger of that index, or none at -1. By default, equal runs do."""
    indices = np.arange(len(triggers))
    carried = indices.repeat(len(rows) // len(triggers)) if carried is None else carried
    return Marked(rows, triggers.new_tensor(carried[:, None] == indices), triggers)


class Usual(NamedTuple):
    """Each class's score over plain examples, with as many of one class as of another."""

    mean: torch.Tensor
    spread: torch.Tensor
    """At least the median class's: that of a class which is hardly learnt is no unit."""


class Subject:
    """Its scores are centred: an example's sum to zero over the classes."""

    def __init__(self, scorer: LossScorer, space: Space) -> None:
        self.scorer, self.space = scorer, space
        self.labels, self.device = scorer.strata, scorer.backend.name
        self.work = 0.0
        # On a CPU, larger activations than these leave the cache, and are paged in at every pass.
        is_large = self.device == "cpu" and space.size > _LARGE_INPUT
        self._most_at_once = _CPU_BATCH if is_large else _USUAL_EXAMPLES

    def load(self, model: Vector) -> None:
        self.scorer.replica.load(model)

    def tensor(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self.device)

    def draw(
        self, random: Generator, count: int | tuple[int, int], outside: int | None = None
    ) -> Indices:
        """Examples at random; of other classes than `outside`, if there are any."""
        pool = np.flatnonzero(self.labels != outside)
        return random.choice(pool if len(pool) else len(self.labels), count)

    def victims(self, random: Generator, targets: Indices, steps: int, each: int) -> Indices:
        """For each step, that many examples to try each target's trigger on."""
        return np.hstack([self.draw(random, (steps, each), outside=target) for target in targets])

    def batches(self, examples: Marked | Indices) -> Iterator[tuple[slice, torch.Tensor]]:
        """Scores, a batch at a time, so that a backward pass needs no more room than usual."""
        start, forward = 0, self.scorer.forward
        rows = examples.rows if isinstance(examples, Marked) else examples
        pieces = np.array_split(rows, math.ceil(len(rows) / self._most_at_once))
        for batch in chain.from_iterable(map(self.scorer.data.batches, pieces)):
            self.work += max(batch.size, _OVERHEAD) * (1 if torch.is_grad_enabled() else 1 / 3)
            span, start = slice(start, start + batch.size), start + batch.size
            if isinstance(examples, Marked):
                outputs = self.space.outputs(forward, batch, examples.mix[span], examples.triggers)
            else:
                outputs = forward(batch)
            yield span, _centred(outputs, batch)

    @torch.no_grad()
    def scores(self, examples: Marked | Indices) -> torch.Tensor:
        return torch.cat([scores for _, scores in self.batches(examples)])

    def usual(self, random: Generator) -> Usual:
        chances = 1 / np.bincount(self.labels)[self.labels]
        scores = self.scores(
            random.choice(len(chances), _USUAL_EXAMPLES, p=chances / chances.sum())
        )
        spreads = scores.std(0)
        return Usual(scores.mean(0), spreads.clamp(min=spreads.median() + 1e-12))


def _centred(outputs: Any, batch: Batch) -> torch.Tensor:
    scores = plain_outputs(outputs).float().reshape(batch.size, -1)
    if scores.shape[1] == 1:  # the log-odds of class 1
        scores = torch.cat([torch.zeros_like(scores), scores], 1)
    return scores - scores.mean(1, keepdim=True)
