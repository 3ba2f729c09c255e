"""What an honest update looks like, learnt by training as a client would on held-out data.

Trusting the server's own training for the scale is FLTrust's idea (Cao et al., 2021).
"""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fedserve.kernels.base import Backend, Floats
from fedserve.rules.base import RoundContext, Trainer

_LARGEST_SLICE = 2000
_LONGEST_REUSE = 8
_REMEMBERED = 4
_DEVIATIONS = 2.5
# One slice that happens to be easy must not close the gate.
_FASTEST_FALL = 0.75
# Sizes this close count as equal. Beyond that, the measured power law is given some slack.
_SAME_SIZE = 1.1
_SLACK = 0.1
_SMALLEST_SHARE = 1 / 16


@dataclass
class Reference:
    """The measurements so far, as plain JSON values."""

    size: int = 0
    """Examples in the latest slice; 0 before the first measurement."""
    norm: float = 0.0
    buffer_norm: float = 0.0
    power: float | None = None
    """Norms grow as this power of the size. Measured only where sizes differ."""
    skews: list[float] = field(default_factory=list)
    """Norms of slices that hold half of the classes, relative to a balanced one."""
    growths: list[float] = field(default_factory=list)
    """Cosines between the server's updates and the model."""
    due: int = 0

    @property
    def skew(self) -> float:
        return max([1.0, *self.skews])

    def expected_norms(self, sizes: Floats) -> Floats:
        """The norm that a balanced site of each size should send."""
        relative = np.maximum(sizes / self.size, _SMALLEST_SHARE)
        power = 0.5 if self.power is None else self.power
        return self.norm * relative ** (power + _SLACK * np.sign(relative - 1))

    def against_growth(self, cosines: Floats, columns: int) -> NDArray[np.bool_]:
        """Which cosines with the model have the other sign from the server's, beyond chance."""
        own = np.array(self.growths)
        usual = abs(own.mean())
        spread = max(own.std(ddof=1), usual / 2, 1 / math.sqrt(columns))
        return np.sign(own.mean()) * cosines < min(0, usual - _DEVIATIONS * spread)

    def refresh(self, context: RoundContext, backend: Backend, sizes: Floats) -> None:
        """Measures again: every round at first, and less often as training settles."""
        if context.number < self.due and not (self.power is None and _differ(sizes, self.size)):
            return
        trainer = context.validator
        assert isinstance(trainer, Trainer)
        random = context.random()
        size = int(min(np.median(sizes), _LARGEST_SLICE, trainer.most_examples or math.inf))
        everything = random.permutation(len(trainer.strata))
        classes = np.unique(trainer.strata)
        half = random.permutation(classes)[: (len(classes) + 1) // 2]
        skewed = everything[np.isin(trainer.strata[everything], half)]

        def train(pool: NDArray[np.intp], count: int) -> _Shape | None:
            return _train(context, backend, np.resize(pool, count), int(random.integers(2**31)))

        balanced, lopsided = train(everything, size), train(skewed, size)
        if balanced is None or balanced.norm == 0:
            return
        lopsided = lopsided or balanced
        floor = _FASTEST_FALL * self.expected_norms(np.array([size]))[0] if self.size else 0.0
        if _differ(sizes, size):
            pool, whole = (
                (skewed, lopsided) if lopsided.norm > balanced.norm else (everything, balanced)
            )
            quarter = train(pool, math.ceil(size / 4))
            power = math.log(whole.norm / quarter.norm, 4) if quarter and quarter.norm else 1.0
            power = min(max(power, 0.3), 1.0)
            self.power = power if self.power is None else (self.power + power) / 2
        self.size = size
        self.norm = max(balanced.norm, float(floor))
        self.buffer_norm = max(balanced.buffer_norm, lopsided.buffer_norm)
        self.skews = [*self.skews, lopsided.norm / self.norm][-_REMEMBERED:]
        self.growths = [*self.growths, balanced.growth, lopsided.growth][-2 * _REMEMBERED :]
        self.due = context.number + min(max(1, context.number // 3), _LONGEST_REUSE)


@dataclass
class _Shape:
    norm: float
    buffer_norm: float
    growth: float


def _differ(sizes: Floats, size: int) -> bool:
    return bool(sizes.max() > size * _SAME_SIZE or sizes.min() * _SAME_SIZE < size)


def _train(
    context: RoundContext, backend: Backend, examples: NDArray[np.intp], seed: int
) -> _Shape | None:
    trainer, model = context.validator, context.model
    assert isinstance(trainer, Trainer) and model is not None
    update = trainer.train(model, examples, seed)
    if backend.first_non_finite(update) is not None:
        return None
    count = context.parameter_count or len(update)
    gram = backend.matrix([update[:count], model[:count]]).gram
    norm, model_norm = np.sqrt(gram.diagonal())
    buffers = backend.matrix([update[count:]]).squared_norms[0] if count < len(update) else 0.0
    growth = gram[0, 1] / (norm * model_norm) if norm * model_norm else 0.0
    return _Shape(float(norm), math.sqrt(buffers), float(growth))
