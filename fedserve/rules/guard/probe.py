"""The validation loss and its slopes near the current model, with their sampling error."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fedserve.kernels.base import Floats, UpdateMatrix, Vector
from fedserve.rules.base import Critic, RoundContext

Indices = NDArray[np.intp]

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


class Probe:
    """Updates here hold parameters only. A round's probes share a sample, so they compare."""

    def __init__(self, context: RoundContext, site_size: float) -> None:
        assert isinstance(context.validator, Critic) and context.model is not None
        self.critic, self.model = context.validator, context.model
        self._order = context.random().spawn(1)[0].permutation(len(self.critic.strata))
        self._pools = _common_and_rare(self._order, self.critic.strata)
        # Half of a site's examples, so that the server's work stays in proportion to a site's.
        self.sample = self._order[: int(np.clip(site_size / 2, _FEWEST_EXAMPLES, _MOST_EXAMPLES))]
        self._folds = np.array_split(self.sample, np.clip(len(self.sample) // 4, 1, _FOLDS))
        self._position = len(self.sample)
        self.before = float(self.critic.losses(self.model, [self.sample])[0])
        if math.isfinite(self.before):
            context.notes.setdefault("first_loss", abs(self.before))
        self.scale = max(abs(self.before), NEGLIGIBLE * context.notes.get("first_loss", 0)) or 1.0
        """What changes of the loss are measured by: to double next to nothing is no harm."""

    def moved(self, update: Vector) -> Vector:
        moved = self.model.copy()
        with np.errstate(over="ignore"):
            moved[: len(update)] += update
        return moved

    def rise(self, update: Vector) -> float:
        """Of the loss, as a share of `scale`."""
        return (float(self._losses(update, [self.sample])[0]) - self.before) / self.scale

    def is_significant_rise(self, update: Vector) -> bool:
        before, after = (
            self.critic.losses(self.model, self._folds),
            self._losses(update, self._folds),
        )
        if not np.isfinite([before, after]).all():
            return True
        rise = Effects.of(after - before, len(self.sample))
        return bool(rise.mean > SIGNIFICANT * rise.error)

    def helps_some_classes(self, update: Vector) -> bool:
        """The common ones, or the rare ones."""
        samples, before = self._by_rarity
        return bool((self._losses(update, samples) < before).any())

    @cached_property
    def _by_rarity(self) -> tuple[list[Indices], Floats]:
        samples = [pool[: 2 * len(self._folds[0])] for pool in self._pools if len(pool)]
        return samples, self.critic.losses(self.model, samples)

    def slopes(self, update: Vector, rows: UpdateMatrix) -> Floats:
        """Along each row, after `update`. Zeros where the loss has none."""
        return self._slopes(update, [self.sample], rows)[0]

    def slopes_by_fold(self, update: Vector, rows: UpdateMatrix) -> Floats:
        return self._slopes(update, self._folds, rows)

    def next_slopes(self, update: Vector, rows: UpdateMatrix) -> Floats:
        """On a further, smaller batch."""
        batch = np.roll(self._order, -self._position)[: 2 * len(self._folds[0])]
        self._position += len(batch)
        return self._slopes(update, [batch], rows)[0]

    def impartial_slopes(self, update: Vector, rows: UpdateMatrix) -> tuple[Floats, int]:
        """Slopes by fold, and how many examples there are to draw such folds from.

        Where one class is the majority, the folds mix it with the rest so that favouring either
        gains nothing. Else a specialist, who sees mostly the rest, would seem to do harm.
        """
        pools, size, folds = self._pools, len(self.sample), len(self._folds)
        pulls = [0.0]
        if len(pools[1]) and np.ptp(self.critic.strata[pools[0]]) == 0:
            gradients = [self.critic.gradient(self.moved(update), p[: size // 2]) for p in pools]
            if all(gradient is not None for gradient in gradients):
                pulls = np.sqrt(rows.backend.matrix(gradients).squared_norms).tolist()
        if not all(pulls):
            return self.slopes_by_fold(update, rows), len(self._order)
        common = int(np.clip(round(size * pulls[1] / sum(pulls)), 1, size - 1))
        counts = common, size - common
        sample = np.concatenate(list(map(np.resize, pools, counts)))
        available = min(
            len(pool) * size // count for pool, count in zip(pools, counts, strict=True)
        )
        return self._slopes(update, [sample[k::folds] for k in range(folds)], rows), available

    def confusions(self, update: Vector, rows: UpdateMatrix) -> Floats:
        """In standard deviations over the examples; NaN if unknown."""
        unknown = np.full(rows.n, np.nan)
        by_fold = self.critic.confusions(self.moved(update), self._folds, rows)
        if by_fold is None:
            return unknown
        mean, spread, _ = Effects.of(by_fold, len(self.sample))
        return np.divide(mean, spread, out=unknown, where=spread > 0)

    def _losses(self, update: Vector, folds: Sequence[Indices]) -> Floats:
        return self.critic.losses(self.moved(update), folds)

    def _slopes(self, update: Vector, folds: Sequence[Indices], rows: UpdateMatrix) -> Floats:
        slopes = self.critic.slopes(self.moved(update), folds, rows)
        return np.zeros((len(folds), rows.n)) if slopes is None else slopes


def _common_and_rare(order: Indices, strata: Indices) -> list[Indices]:
    """The examples of the commonest classes, which are about half or more; and the others."""
    classes, counts = np.unique(strata, return_counts=True)
    by_count = np.argsort(-counts, kind="stable")
    middles = np.cumsum(counts[by_count]) - counts[by_count] / 2
    is_common = np.isin(strata[order], classes[by_count][middles <= len(strata) / 2])
    return [order[is_common], order[~is_common]]
