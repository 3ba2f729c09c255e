"""Scores a torch Module on held-out examples that stay on the back end's device."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedserve.errors import ConfigError
from fedserve.kernels.base import Backend, Vector
from fedserve.seeding import seeded
from fedserve.tasks.task import Task
from fedserve.tensors.layout import Layout
from fedserve.validation.contest import exact_contest, race
from fedserve.validation.faults import NotFinite
from fedserve.validation.metric import (
    are_class_scores,
    no_default_metric,
    plain_outputs,
    score_outputs,
)
from fedserve.validation.replica import Replica
from fedserve.validation.scorer import Scorer

# On a CPU, a batch whose activations stay in cache is nearly three times as fast as one of 1,000.
_CPU_BATCH = 64
_GPU_BATCH = 512


class HeldOutScorer(Scorer):
    def __init__(self, task: Task, layout: Layout, backend: Backend, seed: int) -> None:
        super().__init__(task, layout, backend, seed)
        if task.evaluate is not None:
            self.replicas.append(Replica(task.model, layout, backend))
        self.replica = self.replicas[-1]
        if isinstance(task.loss, torch.nn.Module):  # it may hold class weights
            self.task = replace(task, loss=copy.deepcopy(task.loss).to(backend.name))
        self.batch = _CPU_BATCH if backend.name == "cpu" else _GPU_BATCH
        self.inputs, self.targets = _on_device(task.validation, layout, backend.name)
        with seeded(seed), torch.no_grad():
            self.classifies = are_class_scores(self._probe(), self.targets)
        if not (self.classifies or task.evaluate or task.metric or task.loss):
            raise no_default_metric()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return plain_outputs(self.replica.model(inputs))

    def outputs(self, inputs: torch.Tensor) -> torch.Tensor:
        """The loaded model's outputs."""
        with torch.no_grad():
            return finite(torch.cat([self.forward(batch) for batch in inputs.split(self.batch)]))

    def examples(self, indices: NDArray[np.intp]) -> tuple[torch.Tensor, torch.Tensor]:
        rows = torch.as_tensor(indices, device=self.backend.name)
        return self.inputs.index_select(0, rows), self.targets.index_select(0, rows)

    def contest(
        self, models: Sequence[Vector], *, racing: bool, seed: int
    ) -> tuple[int, list[float | None]]:
        if self.task.evaluate or self.task.metric or not self.classifies:
            return super().contest(models, racing=racing, seed=seed)
        usable = [self.backend.first_non_finite(model) is None for model in models]
        loaded = None

        def judge(candidate: int, indices: NDArray[np.intp]) -> Any:
            def classify(model: Vector) -> Any:
                nonlocal loaded
                if loaded is not model:
                    loaded = model
                    self.replica.load(model)
                inputs, targets = self.examples(indices)
                return _errors_and_margins(self.outputs(inputs), targets)

            if not usable[candidate]:
                return None
            return self._attempt("the model's forward pass", classify, models[candidate])

        order = np.random.default_rng(seed).permutation(len(self.targets))
        result = (race if racing else exact_contest)(judge, len(models), order)
        loaded = None  # a fault may be tried again, after other models
        return result

    def _score(self, model: Vector) -> float:
        if self.task.evaluate is not None:
            return super()._score(model)
        self.replica.load(model)
        return score_outputs(self.task, self.outputs(self.inputs), self.targets)

    def _probe(self) -> torch.Tensor:
        """Outputs for two examples, in `channels_last` if the model allows it: twice as fast."""
        model, inputs = self.replica.model, self.inputs[:2]
        try:
            outputs = self.forward(inputs)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise ConfigError(
                f"the task's model fails on its validation inputs: {error}"
            ) from error
        if not isinstance(outputs, torch.Tensor):
            raise ConfigError(
                f"the task's model returns a {type(outputs).__name__}, not a tensor; "
                "set `evaluate` in place of `validation`"
            )
        kernels = [weight for weight in model.parameters() if weight.ndim == 4]
        if kernels:
            for kernel in kernels:
                kernel.data = kernel.data.to(memory_format=torch.channels_last)
            try:
                self.forward(inputs)
            except RuntimeError:  # `view` on an activation
                for kernel in kernels:
                    kernel.data = kernel.data.clone(memory_format=torch.contiguous_format)
        return outputs


def _on_device(validation: Any, layout: Layout, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    try:
        inputs, targets = (
            part.detach() if isinstance(part, torch.Tensor) else torch.from_numpy(np.array(part))
            for part in validation
        )
        lengths = len(inputs), len(targets)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"`validation` must be (inputs, targets), two arrays: {error}") from error
    if lengths[0] != lengths[1] or lengths[0] == 0:
        raise ConfigError(f"`validation` has {lengths[0]} inputs and {lengths[1]} targets")
    if not (inputs.isfinite().all() and targets.isfinite().all()):
        raise ConfigError("`validation` holds NaN or infinity, so no model could be scored on it")
    if all(spec.dtype != "float64" for spec in layout.specs):  # NumPy's default type is no choice
        inputs, targets = (x.float() if x.dtype == torch.float64 else x for x in (inputs, targets))
    if not (targets.is_floating_point() or targets.dtype == torch.bool):
        targets = targets.long()
    return inputs.to(device), targets.to(device)


def finite(outputs: torch.Tensor) -> torch.Tensor:
    if not outputs.isfinite().all():
        raise NotFinite
    return outputs


def _errors_and_margins(
    outputs: torch.Tensor, targets: torch.Tensor
) -> tuple[NDArray[np.bool_], NDArray[np.float32]]:
    column = targets[:, None]
    runner_up = outputs.scatter(1, column, -math.inf).amax(1)
    margins = outputs.gather(1, column)[:, 0].float() - runner_up.float()
    return (outputs.argmax(1) != targets).cpu().numpy(), margins.cpu().numpy()
