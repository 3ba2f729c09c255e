"""What is measured of every update in every round. None of it is a verdict yet."""

from dataclasses import dataclass
from functools import cached_property
from statistics import median_low
from typing import Self

import numpy as np

from fedserve.kernels.base import Floats, Mask, UpdateMatrix, Vector
from fedserve.rules.base import RoundContext
from fedserve.rules.guard.ledger import LEAST_WEIGHT
from fedserve.rules.guard.probe import Effects, Probe
from fedserve.rules.guard.yardstick import Yardstick, alignments, size_factors

# At a trained model all slopes are near zero, and wrong labels can even pass for a regulariser. So
# they are taken part of the way back to the first model, but later on only a few rounds' worth:
# honest sites then pull backwards too.
_LOOK_BACK, _LOOK_BACK_ROUNDS = 0.25, 3
_SPECIALISTS_CONFUSION = 0.3
"""What right labels can reach at a site whose one class resembles others."""


@dataclass(frozen=True)
class Survey:
    rows: UpdateMatrix
    """The updates' parameters."""
    sizes: Floats
    accused: Mask
    """Before this round."""
    lengths: Floats
    """As if every site were of one size."""
    alignments: Floats
    """Cosines with the run's progress so far."""
    undoing: Mask
    """Whether each goes against that progress, where the server's own training goes with it."""
    by_fold: Floats
    """Folds × rows: the slope of the validation loss."""
    effects: Effects
    is_impartial: bool
    """Whether favouring a class leaves those slopes alone, as it does with two."""
    confusions: Floats
    """A classifier's slopes without what favouring a class does, in standard deviations; or NaN."""
    available: int
    """The number of examples that limits the slopes' accuracy over many rounds."""
    own_buffers: float
    """The norm of the buffers after the server's own training, or zero."""

    @classmethod
    def of(
        cls,
        rows: UpdateMatrix,
        first: Vector,
        sizes: Floats,
        accused: Mask,
        context: RoundContext,
        probe: Probe,
        yardstick: Yardstick,
    ) -> Self:
        progress = probe.model[: rows.d] - first
        yardstick.refresh(context, rows.backend, progress, median_low(sizes))
        back = progress * -np.float32(min(_LOOK_BACK, _LOOK_BACK_ROUNDS / context.number))
        by_fold, confusions, available = probe.survey(back, rows)
        factors = size_factors(sizes, yardstick.size or median_low(sizes))
        lengths, effects = np.sqrt(rows.squared_norms), Effects.of(by_fold, len(probe.sample))
        aligned = alignments(rows, progress)
        return cls(
            rows,
            sizes,
            accused,
            lengths / factors,
            aligned,
            (aligned < -yardstick.alignment / 4) & (yardstick.alignment > 0),
            by_fold,
            effects,
            probe.classes <= 2,
            confusions,
            available,
            yardstick.buffers,
        )

    @property
    def trust(self) -> Floats:
        """A factor on each weight. It falls with this round's confusion, which accuses nobody."""
        return np.fmin(1 - self.confusions / _SPECIALISTS_CONFUSION, 1).clip(LEAST_WEIGHT)

    @cached_property
    def harms(self) -> Floats:
        """The slopes. If all the trusted rise as training goes on, the validation data is off."""
        mean, spread, _ = self.effects
        witnesses = (spread > 0) & (~self.accused if (~self.accused).sum() > 1 else True)
        rises = mean[witnesses] / spread[witnesses]
        harms = mean - max(0.0, min(rises, default=0.0)) * spread * (self.alignments >= 0)
        # One round's confusion is too unsteady to accuse a site on its own.
        surely = np.minimum(self.confusions - _SPECIALISTS_CONFUSION, _SPECIALISTS_CONFUSION)
        harms = np.fmax(harms, surely * spread)
        # A site with few classes sways the loss mostly by favouring them, whatever its labels are.
        harms = harms if self.is_impartial else np.fmin(harms, self.confusions * spread)
        # Where the trusted do no good on the whole, undoing their work would pass for amends.
        return np.where(self.accused & (rises.sum() > 0), harms.clip(min=0), harms)
