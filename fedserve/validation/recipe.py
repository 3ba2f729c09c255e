"""Adds the loss, its gradient and the clients' training recipe to a held-out scorer."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedserve.errors import ConfigError
from fedserve.kernels.base import Backend, Vector
from fedserve.tasks.task import Task
from fedserve.tensors.layout import Layout
from fedserve.tensors.named import named_tensors
from fedserve.tensors.state import ModelState
from fedserve.validation.held_out import HeldOutScorer, finite
from fedserve.validation.replica import Replica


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
        self._criterion: Any = self.task.loss or torch.nn.functional.cross_entropy
        self.config = {**task.config, **config}
        self.client_examples = task.client_examples
        self.strata = _strata(self.targets)
        # A second copy, as a client would hold it: the first is laid out for fast evaluation.
        self._trainee = Replica(task.model, layout, backend)
        self.replicas.append(self._trainee)
        self.set_state(ModelState.of(task.model, layout))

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
            start = self._flat(named_tensors(trainee.model))
            try:
                with _gradients(self.backend.name):
                    train(trainee.model, *self.examples(indices), dict(self.config))
                return self.backend.from_torch(self._flat(named_tensors(trainee.model)).sub_(start))
            finally:
                trainee.model.zero_grad()
                trainee.restore()

        update = self._attempt("the task's `train`", trained, model, seed)
        return self.backend.xp.full_like(model, math.nan) if update is None else update

    def loss(self, model: Vector, indices: NDArray[np.intp]) -> float:
        def mean_loss(model: Vector) -> float:
            self.replica.load(model)
            inputs, targets = self.examples(indices)
            return float(self._criterion(self.outputs(inputs), targets))

        loss = self._attempt("the task's `loss`", mean_loss, model)
        return loss if loss is not None and math.isfinite(loss) else math.inf

    def gradient(self, model: Vector, indices: NDArray[np.intp]) -> Vector | None:
        # cuDNN has no backward pass for a recurrent layer in evaluation mode.
        recurrent = any(isinstance(part, torch.nn.RNNBase) for part in self.replica.model.modules())

        def slope(model: Vector) -> Vector:
            self.replica.load(model)
            self.replica.model.zero_grad()
            batches = zip(*(x.split(self.batch) for x in self.examples(indices)), strict=True)
            with _gradients(self.backend.name, cudnn=not recurrent):
                for inputs, targets in batches:
                    loss = self._criterion(finite(self.forward(inputs)), targets)
                    (loss * len(inputs) / len(indices)).backward()
            tensors = named_tensors(self.replica.model)
            flat = self._flat({name: tensor.grad for name, tensor in tensors.items()})
            return self.backend.from_torch(flat)

        gradient = self._attempt("the gradient of the task's `loss`", slope, model)
        if gradient is None or self.backend.first_non_finite(gradient) is not None:
            return None
        return gradient

    def _flat(self, tensors: Mapping[str, torch.Tensor | None]) -> torch.Tensor:
        flat = torch.zeros(self.layout.float_count, dtype=torch.float32, device=self.backend.name)
        for spec, span in self.layout.floats:
            if (tensor := tensors[spec.name]) is not None:
                flat[span].view(spec.shape).copy_(tensor.detach().to_dense())
        return flat


@contextmanager
def _gradients(device: str, cudnn: bool = True) -> Iterator[None]:
    """Turns gradients on, and makes them repeatable on a GPU. Precision stays the task's choice."""
    with torch.enable_grad(), ExitStack() as restore:
        # Not `cudnn.flags`, which raises once the task has set `torch.backends.fp32_precision`.
        flags = {} if device == "cpu" else {"enabled": cudnn, "deterministic": True}
        for flag, value in flags.items():
            before = getattr(torch.backends.cudnn, flag)
            restore.callback(setattr, torch.backends.cudnn, flag, before)
            setattr(torch.backends.cudnn, flag, value)
        yield


def _strata(targets: torch.Tensor) -> NDArray[np.intp]:
    values = targets.reshape(len(targets), -1)
    if values.shape[1] == 1 and not values.is_floating_point():
        return values[:, 0].cpu().numpy().astype(np.intp)
    level = values.float().mean(1)
    return (level > level.mean()).cpu().numpy().astype(np.intp)
