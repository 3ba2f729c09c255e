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
from fedserve.tensors.frameworks.torch_module import parameters_replaced
from fedserve.tensors.layout import Layout
from fedserve.tensors.named import named_tensors
from fedserve.tensors.state import ModelState
from fedserve.validation.held_out import HeldOutScorer, finite
from fedserve.validation.metric import plain_outputs
from fedserve.validation.pairing import Pairing
from fedserve.validation.replica import Replica

_TRIAL_SIZES = (32, 2000)


class RecipeScorer(HeldOutScorer):
    def __init__(
        self,
        pairing: Pairing,
        layout: Layout,
        backend: Backend,
        seed: int,
        config: Mapping[str, Any],
    ) -> None:
        super().__init__(pairing, layout, backend, seed)
        task, self.layout = self.task, layout
        self._criterion: Any = task.loss or _cross_entropy
        self.config = {**task.config, **config}
        self.client_examples = task.client_examples
        self.strata, self.most_examples = self.data.strata, self.data.most_at_once
        # A second copy, as a client would hold it: the first is laid out for fast evaluation.
        self._trainee = Replica(task.model, layout, self.backend)
        self.replicas.append(self._trainee)
        if hasattr(self.replica.model, "disable_hooks"):  # Opacus's fail in evaluation mode
            self.replica.model.disable_hooks()
        self.set_state(ModelState.of(task.model, layout))

    def try_out(self, state: ModelState, trains: bool) -> None:
        super().try_out(state, trains)
        if not trains:
            return
        model, few = self.set_state(state), np.arange(min(self.data.size, _TRIAL_SIZES[0]))
        self.loss(model, few)
        self.gradient(model, few)
        self.refuse_faults()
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
            start = self._flat(trainee.model)
            try:
                with _gradients(self.backend.name):
                    train(trainee.model, *self.data.take(indices)[:2], dict(self.config))
                return self.backend.from_torch(self._flat(trainee.model).sub_(start))
            finally:
                trainee.model.zero_grad()
                trainee.restore()

        update = self._attempt("the task's `train`", trained, model, seed)
        return self.backend.xp.full_like(model, math.nan) if update is None else update

    def loss(self, model: Vector, indices: NDArray[np.intp]) -> float:
        def mean_loss(model: Vector) -> float:
            self.replica.load(model)
            return self.mean_over(self._criterion, indices)

        loss = self._attempt("the task's `loss`", mean_loss, model)
        return loss if loss is not None and math.isfinite(loss) else math.inf

    def gradient(self, model: Vector, indices: NDArray[np.intp]) -> Vector | None:
        module = self.replica.model
        # cuDNN has no backward pass for a recurrent layer in evaluation mode.
        recurrent = any(isinstance(part, torch.nn.RNNBase) for part in module.modules())

        def slope(model: Vector) -> Vector:
            self.replica.load(model)
            module.zero_grad()
            with _gradients(self.backend.name, cudnn=not recurrent):
                for batch in self.data.batches(indices):
                    loss = self._criterion(finite(self.forward(batch)), batch.targets)
                    (loss * batch.size / len(indices)).backward()
            with parameters_replaced(module, _gradient_of):
                flat = self._flat(module)
            flat[self.layout.parameter_count :] = 0
            return self.backend.from_torch(flat)

        gradient = self._attempt("the gradient of the task's `loss`", slope, model)
        if gradient is None or self.backend.first_non_finite(gradient) is not None:
            return None
        return gradient

    def _flat(self, module: torch.nn.Module) -> torch.Tensor:
        tensors = named_tensors(module)
        flat = torch.empty(self.layout.float_count, dtype=torch.float32, device=self.backend.name)
        for spec, span in self.layout.floats:
            tensor = tensors[spec.name].detach()
            values = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
            flat[span].view(values.shape).copy_(values)
        return flat


def _cross_entropy(outputs: Any, targets: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(plain_outputs(outputs), targets)


def _gradient_of(parameter: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()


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
