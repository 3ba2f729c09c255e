"""The validation loss as a function of a round's update."""

import numpy as np
from numpy.typing import NDArray

from fedserve.kernels.base import Backend, Vector
from fedserve.rules.base import RoundContext, Trainer

_CHECK_EXAMPLES = 512


class Objective:
    def __init__(self, context: RoundContext, backend: Backend) -> None:
        assert isinstance(context.validator, Trainer) and context.model is not None
        self.trainer = context.validator
        self.model = context.model
        self.backend = backend
        self._order = context.random().spawn(1)[0].permutation(len(self.trainer.strata))
        self.examples = len(self._order)
        self._position = 0
        self.before = self.trainer.loss(self.model, self._sample(_CHECK_EXAMPLES))
        """The current model's loss, on the examples that `loss` uses by default."""

    def loss(self, update: Vector, examples: int = _CHECK_EXAMPLES) -> float:
        """The loss after `update`, always on the same examples, so that losses compare closely."""
        return self.trainer.loss(self._moved(update), self._sample(examples))

    def gradient(self, update: Vector, examples: int) -> Vector | None:
        """The gradient after `update`, on the next batch of examples."""
        batch = np.roll(self._order, -self._position)[:examples]
        self._position += examples
        return self.trainer.gradient(self._moved(update), batch)

    def _sample(self, examples: int) -> NDArray[np.intp]:
        return self._order[-examples:]  # the batches start from the other end

    def _moved(self, update: Vector) -> Vector:
        """An update may leave out the buffers, which then keep their values."""
        moved = self.model.copy()
        with np.errstate(over="ignore"):
            moved[: len(update)] += update
        return moved
