"""Adds the loss, its gradient and the clients' training recipe to a held-out scorer."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedserve.errors import ConfigError
from fedserve.kernels.base import Backend, Vector
from fedserve.tasks.seeding import seeded
from fedserve.tasks.task import Task
from fedserve.tasks.validation.held_out import HeldOutScorer
from fedserve.tasks.validation.replica import Replica
from fedserve.tasks.validation.scorer import tolerant
from fedserve.tensors.access import named_tensors
from fedserve.tensors.layout import Layout
from fedserve.tensors.state import ModelState


class UnknownLoss(ConfigError):
    """The task names no loss, and cross-entropy does not fit it."""


class RecipeScorer(HeldOutScorer):
    def __init__(
        self, task: Task, layout: Layout, backend: Backend, seed: int, config: Mapping[str, Any]
    ) -> None:
        super().__init__(task, layout, backend, seed)
        if task.loss is None and not self.classifies:
            raise UnknownLoss("the task does not classify, so it must also set `loss`")
        self.layout = layout
        self.config = {**task.config, **config}
        self.client_examples = task.client_examples
        self.strata = _strata(self.targets)
        # A second copy, as a client would hold it: the first is laid out for fast evaluation.
        self._trainee = Replica(task.model, layout, backend)
        self.replicas.append(self._trainee)
        self.set_state(ModelState.of(task.model, layout))

    def train(self, model: Vector, indices: NDArray[np.intp], seed: int) -> Vector:
        assert self.task.train is not None
        trainee = self._trainee
        has_buffers = self.layout.parameter_count < self.layout.float_count
        batch = self.config.get("batch_size")
        if has_buffers and len(indices) % (batch if isinstance(batch, int) and batch else 2) == 1:
            indices = np.resize(indices, len(indices) + 1)  # BatchNorm refuses a last batch of one
        with self._timed():
            trainee.load(model)
            trainee.model.train()
            start = self._flat(named_tensors(trainee.model))
            update = torch.full_like(start, math.nan)
            with seeded(seed), _seeded_device(self.backend.name, seed), _gradients(), tolerant():
                self.task.train(trainee.model, *self.examples(indices), dict(self.config))
                update = self._flat(named_tensors(trainee.model)).sub_(start)
            trainee.model.zero_grad()
            trainee.restore()
            return self.backend.from_torch(update)

    def loss(self, model: Vector, indices: NDArray[np.intp]) -> float:
        loss = math.inf
        with self._timed(), seeded(self.seed), tolerant():
            self.replica.load(model)
            inputs, targets = self.examples(indices)
            if (outputs := self.outputs(inputs)) is not None:
                loss = float(self.criterion(outputs, targets))
        return loss if math.isfinite(loss) else math.inf

    def gradient(self, model: Vector, indices: NDArray[np.intp]) -> Vector | None:
        # cuDNN has no backward pass for a recurrent layer in evaluation mode.
        recurrent = any(isinstance(part, torch.nn.RNNBase) for part in self.replica.model.modules())
        with self._timed(), seeded(self.seed), _gradients(cudnn=not recurrent), tolerant():
            self.replica.load(model)
            self.replica.model.zero_grad()
            for inputs, targets in zip(
                *(x.split(self.batch) for x in self.examples(indices)), strict=True
            ):
                outputs = self.forward(inputs)
                if not outputs.isfinite().all():
                    return None
                (self.criterion(outputs, targets) * len(inputs) / len(indices)).backward()
            tensors = named_tensors(self.replica.model)
            flat = self._flat({name: tensor.grad for name, tensor in tensors.items()})
            gradient = self.backend.from_torch(flat)
            if self.backend.first_non_finite(gradient) is None:
                return gradient
        return None

    def _flat(self, tensors: Mapping[str, torch.Tensor | None]) -> torch.Tensor:
        flat = torch.zeros(self.layout.float_count, dtype=torch.float32, device=self.backend.name)
        for spec, span in self.layout.floats:
            if (tensor := tensors[spec.name]) is not None:
                flat[span].view(spec.shape).copy_(tensor.detach().to_dense())
        return flat


@contextmanager
def _seeded_device(device: str, seed: int) -> Iterator[None]:
    if device == "cpu":
        yield
        return
    with torch.random.fork_rng([torch.device(device)]), torch.cuda.device(device):
        torch.cuda.manual_seed(seed)
        yield


@contextmanager
def _gradients(cudnn: bool = True) -> Iterator[None]:
    """Turns gradients on, and makes them repeatable on a GPU."""
    flags = torch.backends.cudnn.flags(enabled=cudnn, deterministic=True, allow_tf32=False)
    with torch.enable_grad(), flags:
        yield


def _strata(targets: torch.Tensor) -> NDArray[np.intp]:
    values = targets.reshape(len(targets), -1)
    if values.shape[1] == 1 and not values.is_floating_point():
        return values[:, 0].cpu().numpy().astype(np.intp)
    level = values.float().mean(1)
    return (level > level.mean()).cpu().numpy().astype(np.intp)
