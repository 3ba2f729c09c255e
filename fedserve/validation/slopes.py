"""Adds the loss and its gradient to a held-out scorer."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from fedserve.errors import CannotInspect, device_errors
from fedserve.kernels.base import Backend, Floats, Indices, UpdateMatrix, Vector
from fedserve.tensors.arrays import memory_of
from fedserve.tensors.frameworks.torch_module import parameters_replaced
from fedserve.tensors.layout import Layout
from fedserve.tensors.named import named_tensors
from fedserve.tensors.state import ModelState
from fedserve.validation.exactness import exactly, without_cudnn
from fedserve.validation.held_out import HeldOutScorer, finite
from fedserve.validation.local import estimate_statistics
from fedserve.validation.metric import plain_outputs
from fedserve.validation.pairing import Pairing

if TYPE_CHECKING:
    from fedserve.validation.triggers.inspector import TriggerInspector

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
        self.slopes(model, [few], self.backend.matrix([model[: self.layout.parameter_count]]), True)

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
            with self._gradients_on():
                found, xp = self._gradients(indices, confusions=False), self.backend.xp
            if not found:
                return None
            return xp.concatenate([found[0], xp.zeros(len(model) - len(found[0]), np.float32)])

        return self._attempt(_GRADIENT, at, model)

    def slopes(
        self, model: Vector, folds: Sequence[Indices], rows: UpdateMatrix, confusions: bool = False
    ) -> Floats | None:
        def at(model: Vector) -> Floats | None:
            self.replica.load(model)
            with self._batch_statistics(), self._gradients_on():
                by_fold = (self._gradients(self._whole(fold), confusions) for fold in folds)
                slopes = [list(map(rows.matvec, found)) for found in by_fold if found]
            return np.array(slopes).swapaxes(0, 1) if slopes else None

        return self._attempt(_GRADIENT, at, model)

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        """For work on the replica whose failure is no fault of a model's."""
        with device_errors(), self._repeatably(self.seed), self._gradients_on():
            yield

    @contextmanager
    def _gradients_on(self) -> Iterator[None]:
        with (
            torch.enable_grad(),
            nullcontext() if self._cudnn else without_cudnn(self.backend.name),
        ):
            yield

    @torch.no_grad()
    def with_own_statistics(self, model: Vector, indices: Indices) -> Vector:
        """The model with BatchNorm's statistics taken from these examples."""
        if not self._norms or self.data.batch_size == 1:
            return model
        self.replica.load(model)
        with exactly(self.backend.name):
            estimate_statistics(self._norms, self.data.batches(self._whole(indices)), self.forward)
        self.replica.restore()
        return self.backend.from_torch(self.flat(self.replica.model))

    def inspector(self) -> "TriggerInspector":
        """Raises `CannotInspect`, with the reason, if the search for backdoors cannot apply."""
        if isinstance(self._inspector, str):
            raise CannotInspect(self._inspector)
        return self._inspector

    @cached_property
    def _inspector(self) -> "TriggerInspector | str":
        from fedserve.validation.triggers.inspector import TriggerInspector

        try:
            return TriggerInspector(self)
        except CannotInspect as error:
            return str(error)

    def _gradients(self, indices: Indices, confusions: bool) -> list[Vector]:
        """Of the parameters. None are given unless finite: the loss may ignore every example."""
        totals: list[torch.Tensor] = []
        for batch in self.data.batches(indices):
            outputs, is_twofold = finite(self.forward(batch)), confusions and self.classifies
            loss = self._criterion(outputs, batch.targets)
            loss = loss if batch.size == len(indices) else loss * (batch.size / len(indices))
            parts = [self.flat_gradient(loss, again=is_twofold)]
            if is_twofold:
                plain_outputs(outputs).register_hook(lambda pulls: pulls - pulls.mean(0))
                parts.append(self.flat_gradient(loss))
            totals = list(map(torch.Tensor.add_, totals, parts)) or parts
        gradients = list(map(self.backend.from_torch, totals))
        is_finite = all(self.backend.first_non_finite(each) is None for each in gradients)
        return gradients if is_finite else []

    def flat_gradient(self, loss: Any, again: bool = False) -> torch.Tensor:
        """Of the loaded model's parameters. `again` keeps the graph for another."""
        for parameter in self._trained:
            parameter.grad = None
        loss.backward(retain_graph=again)
        if self._columns:
            return torch.cat([_gradient_of(each).reshape(-1).float() for each in self._columns])
        with parameters_replaced(self.replica.model, _gradient_of):
            return self.flat(self.replica.model)[: self.layout.parameter_count]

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
