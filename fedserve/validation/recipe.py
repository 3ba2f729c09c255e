"""Adds the clients' training recipe to a scorer that knows the loss."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedserve.errors import ConfigError
from fedserve.kernels.base import Backend, Vector
from fedserve.tensors.layout import Layout
from fedserve.tensors.state import ModelState
from fedserve.validation.pairing import Pairing
from fedserve.validation.replica import Replica
from fedserve.validation.slopes import TRIAL_EXAMPLES, LossScorer

_TRIAL_SIZES = (TRIAL_EXAMPLES, 2000)


class RecipeScorer(LossScorer):
    def __init__(
        self,
        pairing: Pairing,
        layout: Layout,
        backend: Backend,
        seed: int,
        config: Mapping[str, Any],
    ) -> None:
        super().__init__(pairing, layout, backend, seed)
        task = self.task
        self.config = {**task.config, **config}
        self.most_examples = self.data.most_at_once
        # A second copy, as a client would hold it: the first is laid out for fast evaluation.
        self._trainee = Replica(task.model, layout, self.backend)
        self.replicas.append(self._trainee)
        self.set_state(ModelState.of(task.model, layout))

    def set_training(self, config: Mapping[str, Any]) -> None:
        self.config = dict(config)

    def try_out(self, state: ModelState, needs: str | None) -> None:
        super().try_out(state, needs)
        if needs not in ("loss", "recipe"):
            return
        model = self.set_state(state)
        order = np.random.default_rng(0).permutation(self.data.size)
        for size in _TRIAL_SIZES:  # a few examples may not fill one of its batches
            self.take_faults()
            update = self.train(model, np.resize(order, min(size, self.most_examples or size)), 0)
            if not self._faults and update.any():
                return
        self.refuse_faults()
        raise ConfigError(
            "the task's `train` changes nothing; it must train the model that it gets, in place"
        )

    def train(self, model: Vector, indices: NDArray[np.intp], seed: int) -> Vector:
        train, trainee = self.task.train, self._trainee
        assert train is not None
        has_buffers = self.layout.parameter_count < self.layout.float_count
        batch = self.config.get("batch_size")
        if has_buffers and len(indices) % (batch if isinstance(batch, int) and batch else 2) == 1:
            indices = np.resize(indices, len(indices) + 1)  # BatchNorm refuses a last batch of one

        def trained(model: Vector) -> Vector:
            trainee.load(model)
            trainee.model.train()
            start = self.flat(trainee.model)
            try:
                with torch.enable_grad():
                    train(trainee.model, *self.data.take(indices)[:2], dict(self.config))
                return self.backend.from_torch(self.flat(trainee.model).sub_(start))
            finally:
                trainee.model.zero_grad()
                trainee.restore()

        update = self._attempt("the task's `train`", trained, model, seed)
        return self.backend.xp.full_like(model, math.nan) if update is None else update
