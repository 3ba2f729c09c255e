"""Adds the loss and its gradient to a held-out scorer."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.modules.batchnorm import _BatchNorm

from fedserve.kernels.base import Backend, Floats, UpdateMatrix, Vector
from fedserve.tensors.arrays import memory_of
from fedserve.tensors.frameworks.torch_module import parameters_replaced
from fedserve.tensors.layout import Layout
from fedserve.tensors.named import named_tensors
from fedserve.tensors.state import ModelState
from fedserve.validation.held_out import HeldOutScorer, finite
from fedserve.validation.metric import plain_outputs
from fedserve.validation.pairing import Pairing

Indices = NDArray[np.intp]

TRIAL_EXAMPLES = 32
_LOSS, _GRADIENT = "the task's `loss`", "the gradient of the task's `loss`"


class LossScorer(HeldOutScorer):
    def __init__(self, pairing: Pairing, layout: Layout, backend: Backend, seed: int) -> None:
        super().__init__(pairing, layout, backend, seed)
        self.layout, module = layout, self.replica.model
        self._criterion: Any = self.task.loss or _cross_entropy
        self.client_examples, self.strata = self.task.client_examples, self.data.strata
        self._trained = [each for each in module.parameters() if each.requires_grad]
        self._columns = self._parameters_by_column()
        self._norms = [part for part in module.modules() if isinstance(part, _BatchNorm)]
        # cuDNN has no backward pass for a recurrent layer in evaluation mode.
        self._cudnn = not any(isinstance(part, torch.nn.RNNBase) for part in module.modules())
        if hasattr(module, "disable_hooks"):  # Opacus's fail in evaluation mode
            module.disable_hooks()

    def try_out(self, state: ModelState, needs: str | None) -> None:
        super().try_out(state, needs)
        if needs in ("loss", "recipe"):
            self._try_gradient(state)
            self.refuse_faults()

    def has_gradient(self, state: ModelState) -> bool:
        self._try_gradient(state)
        return not self.take_faults()

    def _try_gradient(self, state: ModelState) -> None:
        model, few = self.set_state(state), np.arange(min(self.data.size, TRIAL_EXAMPLES))
        self.loss(model, few)
        self.gradient(model, few)

    def loss(self, model: Vector, indices: Indices) -> float:
        def mean_loss(model: Vector) -> float:
            self.replica.load(model)
            return self.mean_over(self._criterion, indices)

        loss = self._attempt(_LOSS, mean_loss, model)
        return loss if loss is not None and math.isfinite(loss) else math.inf

    def losses(self, model: Vector, folds: Sequence[Indices]) -> Floats:
        def mean_losses(model: Vector) -> list[float]:
            self.replica.load(model)
            with self._batch_statistics():
                return [self.mean_over(self._criterion, self._whole(fold)) for fold in folds]

        losses = np.array(self._attempt(_LOSS, mean_losses, model) or [math.inf] * len(folds))
        return np.where(np.isfinite(losses), losses, math.inf)

    def gradient(self, model: Vector, indices: Indices) -> Vector | None:
        def at(model: Vector) -> Vector | None:
            self.replica.load(model)
            with gradients_on(self.backend.name, self._cudnn):
                gradient, xp = self._gradient(self._criterion, indices), self.backend.xp
            if gradient is None:
                return None
            return xp.concatenate([gradient, xp.zeros(len(model) - len(gradient), np.float32)])

        return self._attempt(_GRADIENT, at, model)

    def slopes(self, model: Vector, folds: Sequence[Indices], rows: UpdateMatrix) -> Floats | None:
        return self._slopes(self._criterion, model, folds, rows)

    def confusions(
        self, model: Vector, folds: Sequence[Indices], rows: UpdateMatrix
    ) -> Floats | None:
        def without_shifts(outputs: Any, targets: Any) -> Any:
            plain_outputs(outputs).register_hook(lambda pulls: pulls - pulls.mean(0))
            return self._criterion(outputs, targets)

        return self._slopes(without_shifts, model, folds, rows) if self.classifies else None

    def _slopes(
        self, criterion: Any, model: Vector, folds: Sequence[Indices], rows: UpdateMatrix
    ) -> Floats | None:
        def at(model: Vector) -> Floats | None:
            self.replica.load(model)
            with self._batch_statistics(), gradients_on(self.backend.name, self._cudnn):
                gradients = (self._gradient(criterion, self._whole(fold)) for fold in folds)
                slopes = [rows.matvec(gradient) for gradient in gradients if gradient is not None]
            return np.array(slopes) if slopes else None

        return self._attempt(_GRADIENT, at, model)

    def _gradient(self, criterion: Any, indices: Indices) -> Vector | None:
        """Of the parameters. None if it is not finite, as on examples that the loss all ignores."""
        for parameter in self._trained:
            parameter.grad = None
        for batch in self.data.batches(indices):
            loss = criterion(finite(self.forward(batch)), batch.targets)
            (loss if batch.size == len(indices) else loss * (batch.size / len(indices))).backward()
        if self._columns:
            flat = torch.cat([_gradient_of(each).reshape(-1).float() for each in self._columns])
        else:
            with parameters_replaced(self.replica.model, _gradient_of):
                flat = self.flat(self.replica.model)[: self.layout.parameter_count]
        gradient = self.backend.from_torch(flat)
        return gradient if self.backend.first_non_finite(gradient) is None else None

    def _parameters_by_column(self) -> list[torch.Tensor]:
        """Empty if `state_dict` copies or reshapes any, and so must be asked for each gradient."""
        tensors, by_memory = named_tensors(self.replica.model), {}
        for parameter in self._trained:
            if not parameter.is_complex():
                by_memory[memory_of(parameter)] = parameter
        specs = [
            spec for spec, span in self.layout.floats if span.stop <= self.layout.parameter_count
        ]
        found = [by_memory.get(memory_of(tensors[spec.name])) for spec in specs if spec.size]
        return [x for x in found if x is not None] if all(x is not None for x in found) else []

    @contextmanager
    def _batch_statistics(self) -> Iterator[None]:
        """As in training: the stored ones lag behind, or are not the sites' at all."""
        norms = self._norms if self.data.batch_size > 1 else []
        tracking = [norm.track_running_stats for norm in norms]
        try:
            for norm in norms:
                norm.training, norm.track_running_stats = True, False
            yield
        finally:
            for norm, tracks in zip(norms, tracking, strict=True):
                norm.training, norm.track_running_stats = False, tracks

    def _whole(self, fold: Indices) -> Indices:
        """BatchNorm refuses a last batch of one."""
        is_lone = self._norms and len(fold) % self.data.batch_size == 1
        return np.resize(fold, len(fold) + 1) if is_lone else fold

    def flat(self, module: torch.nn.Module) -> torch.Tensor:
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
def gradients_on(device: str, cudnn: bool = True) -> Iterator[None]:
    """Turns gradients on, and makes them repeatable on a GPU. Precision stays the task's choice."""
    with torch.enable_grad(), ExitStack() as restore:
        # Not `cudnn.flags`, which raises once the task has set `torch.backends.fp32_precision`.
        flags = {} if device == "cpu" else {"enabled": cudnn, "deterministic": True}
        for flag, value in flags.items():
            before = getattr(torch.backends.cudnn, flag)
            restore.callback(setattr, torch.backends.cudnn, flag, before)
            setattr(torch.backends.cudnn, flag, value)
        yield
