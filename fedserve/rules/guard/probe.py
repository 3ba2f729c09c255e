"""The validation loss and its slopes near the current model, with their sampling error."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from fedserve.kernels.base import Backend, Floats, Indices, UpdateMatrix, Vector
from fedserve.rules.base import Critic, RoundContext

_FEWEST_EXAMPLES, _MOST_EXAMPLES = 128, 512
_FOLDS = 8

SIGNIFICANT = 2.0
"""Standard errors. Chance gives that much in one direction about one time in forty."""
NEGLIGIBLE, NOTABLE = 0.03, 0.1
"""Shares of the loss, or of a usual update."""


class Effects(NamedTuple):
    """What each of several changes does to the loss of one example."""

    mean: Floats
    spread: Floats
    """The standard deviation over the examples."""
    error: Floats
    """That of the mean."""

    @classmethod
    def of(cls, by_fold: Floats, examples: int) -> Self:
        error = np.abs(by_fold[0])
        if len(by_fold) > 1:
            error = by_fold.std(axis=0, ddof=1) / math.sqrt(len(by_fold))
        return cls(by_fold.mean(axis=0), error * math.sqrt(examples), error)


def moved(model: Vector, update: Vector) -> Vector:
    """A copy. The update may hold the parameters only."""
    result = model.copy()
    with np.errstate(over="ignore"):
        result[: len(update)] += update
    return result


class Probe:
    """Updates here hold parameters only. A round's probes share a sample, so they compare."""

    def __init__(self, context: RoundContext, site_size: float) -> None:
        assert isinstance(context.validator, Critic) and context.model is not None
        self.critic, self.model = context.validator, context.model
        self._order = context.random().spawn(1)[0].permutation(len(self.critic.strata))
        _, classes, counts = np.unique(self.critic.strata, return_inverse=True, return_counts=True)
        self.classes, self._pools = len(counts), _common_and_rare(self._order, classes, counts)
        # Half of a site's examples, so that the server's work stays in proportion to a site's.
        self.sample = self._order[: int(np.clip(site_size / 2, _FEWEST_EXAMPLES, _MOST_EXAMPLES))]
        self._folds = np.array_split(self.sample, np.clip(len(self.sample) // 4, 1, _FOLDS))
        self._position, self._batch = len(self.sample), 2 * len(self._folds[0])
        self.before = float(self.critic.losses(self.model, [self.sample])[0])
        if math.isfinite(self.before):
            context.notes.setdefault("first_loss", abs(self.before))
        self.scale = max(abs(self.before), NEGLIGIBLE * context.notes.get("first_loss", 0)) or 1.0
        """What changes of the loss are measured by: to double next to nothing is no harm."""

    def moved(self, update: Vector) -> Vector:
        return moved(self.model, update)

    def rise(self, update: Vector) -> float:
        """Of the loss, as a share of `scale`."""
        return (float(self._losses(update, [self.sample])[0]) - self.before) / self.scale

    def is_significant_rise(self, update: Vector) -> bool:
        losses = self._losses(update, self._folds), self._before_by_fold
        if not np.isfinite(losses).all():
            return True
        rise = Effects.of(np.subtract(*losses), len(self.sample))
        return bool(rise.mean > SIGNIFICANT * rise.error)

    @cached_property
    def _before_by_fold(self) -> Floats:
        return self.critic.losses(self.model, self._folds)

    def helps_some_classes(self, update: Vector) -> bool:
        """The common ones, or the rare ones."""
        samples, before = self._by_rarity
        return bool((self._losses(update, samples) < before).any())

    @cached_property
    def _by_rarity(self) -> tuple[list[Indices], Floats]:
        samples = [pool[: self._batch] for pool in self._pools if len(pool)]
        return samples, self.critic.losses(self.model, samples)

    def slopes_by_fold(self, update: Vector, rows: UpdateMatrix) -> Floats:
        """Along each row, after `update`. Zeros where the loss has none."""
        return self._slopes(update, self._folds, rows)[0]

    def next_slopes(self, update: Vector, rows: UpdateMatrix) -> Floats:
        """On a further, smaller batch."""
        batch = self._order.take(range(self._position, self._position + self._batch), mode="wrap")
        self._position += self._batch
        return self._slopes(update, [batch], rows)[0, 0]

    def survey(self, update: Vector, rows: UpdateMatrix) -> tuple[Floats, Floats, int]:
        """Slopes by fold; confusions; and how many examples there are to draw such folds from.

        Confusions are in standard deviations over the examples, or NaN if unknown.
        """
        sample, available = self._impartial_sample(update, rows.backend)
        folds = [sample[k :: len(self._folds)] for k in range(len(self._folds))]
        kinds, confusions = self._slopes(update, folds, rows, True), np.full(rows.n, np.nan)
        if len(kinds) > 1:
            mean, spread, _ = Effects.of(kinds[1], len(sample))
            np.divide(mean, spread, out=confusions, where=spread > 0)
        return kinds[0], confusions, available

    def _impartial_sample(self, update: Vector, backend: Backend) -> tuple[Indices, int]:
        """Where one class is the majority, it is mixed with the rest so that favouring either gains
        nothing. Else a specialist, who sees mostly the rest, would seem to do harm."""
        pools, size, pulls = self._pools, len(self.sample), [0.0]
        if len(pools[1]) and np.ptp(self.critic.strata[pools[0]]) == 0:
            moved = self.moved(update)
            gradients = [self.critic.gradient(moved, pool[: self._batch]) for pool in pools]
            if all(gradient is not None for gradient in gradients):
                pulls = np.sqrt(backend.matrix(gradients).squared_norms).tolist()
        if not all(pulls):
            return self.sample, len(self._order)
        common = int(np.clip(round(size * pulls[1] / sum(pulls)), 1, size - 1))
        counts = common, size - common
        available = min(
            len(pool) * size // count for pool, count in zip(pools, counts, strict=True)
        )
        return np.concatenate(list(map(np.resize, pools, counts))), available

    def _losses(self, update: Vector, folds: Sequence[Indices]) -> Floats:
        return self.critic.losses(self.moved(update), folds)

    def _slopes(
        self, update: Vector, folds: Sequence[Indices], rows: UpdateMatrix, confusions: bool = False
    ) -> Floats:
        slopes = self.critic.slopes(self.moved(update), folds, rows, confusions)
        return np.zeros((1, len(folds), rows.n)) if slopes is None else slopes


def _common_and_rare(order: Indices, classes: Indices, counts: Indices) -> list[Indices]:
    """The examples of the commonest classes, which are about half or more; and the others."""
    by_count = np.argsort(-counts, kind="stable")
    is_common = np.empty(len(counts), bool)
    is_common[by_count] = np.cumsum(counts[by_count]) - counts[by_count] / 2 <= len(classes) / 2
    chosen = is_common[classes[order]]
    return [order[chosen], order[~chosen]]
