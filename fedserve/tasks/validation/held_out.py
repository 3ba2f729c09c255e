"""Scores a torch Module on held-out examples that stay on the back end's device."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedserve.errors import ConfigError
from fedserve.kernels.base import Backend, Vector
from fedserve.tasks.seeding import seeded
from fedserve.tasks.task import Task
from fedserve.tasks.validation.contest import exact_contest, race
from fedserve.tasks.validation.replica import Replica
from fedserve.tasks.validation.scorer import Scorer, tolerant
from fedserve.tensors.layout import Layout

# On a CPU, a batch whose activations stay in cache is nearly three times as fast as one of 1,000.
_CPU_BATCH = 64
_GPU_BATCH = 512


class HeldOutScorer(Scorer):
    def __init__(self, task: Task, layout: Layout, backend: Backend, seed: int) -> None:
        super().__init__(task, layout, backend, seed)
        if task.evaluate is not None:
            self.replicas.append(Replica(task.model, layout, backend))
        self.replica = self.replicas[-1]
        self.criterion: Any = task.loss or torch.nn.functional.cross_entropy
        if isinstance(task.loss, torch.nn.Module):  # it may hold class weights
            self.criterion = copy.deepcopy(task.loss).to(backend.name)
        self.batch = _CPU_BATCH if backend.name == "cpu" else _GPU_BATCH
        self.inputs, self.targets = _on_device(task.validation, layout, backend.name)
        with seeded(seed), torch.no_grad():
            self.classifies = _are_class_scores(self._probe(), self.targets)
        if not (self.classifies or task.evaluate or task.metric or task.loss):
            raise ConfigError(
                "the default metric, accuracy, needs one output per class and targets that are "
                "class numbers from 0; for anything else give the task a `metric` or a `loss`"
            )

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs = self.replica.model(inputs)
        return getattr(outputs, "logits", outputs)  # Hugging Face models wrap them

    def outputs(self, inputs: torch.Tensor) -> torch.Tensor | None:
        """The loaded model's outputs; None if any is not finite."""
        with torch.no_grad(), tolerant():
            outputs = torch.cat([self.forward(batch) for batch in inputs.split(self.batch)])
            if outputs.isfinite().all():
                return outputs
        return None

    def examples(self, indices: NDArray[np.intp]) -> tuple[torch.Tensor, torch.Tensor]:
        rows = torch.as_tensor(indices, device=self.backend.name)
        return self.inputs.index_select(0, rows), self.targets.index_select(0, rows)

    def contest(
        self, models: Sequence[Vector], *, racing: bool, seed: int
    ) -> tuple[int, list[float | None]]:
        if self.task.evaluate or self.task.metric or not self.classifies:
            return super().contest(models, racing=racing, seed=seed)
        finite = [self.backend.first_non_finite(model) is None for model in models]
        loaded = None

        def judge(candidate: int, indices: NDArray[np.intp]) -> Any:
            nonlocal loaded
            if loaded != candidate:
                self.replica.load(models[candidate])
                loaded = candidate
            inputs, targets = self.examples(indices)
            outputs = self.outputs(inputs) if finite[candidate] else None
            return None if outputs is None else _errors_and_margins(outputs, targets)

        order = np.random.default_rng(seed).permutation(len(self.targets))
        with self._timed(), seeded(self.seed):
            return (race if racing else exact_contest)(judge, len(models), order)

    def _score_loaded(self) -> float:
        if self.task.evaluate is not None:
            return super()._score_loaded()
        outputs = self.outputs(self.inputs)
        if outputs is None:
            return -math.inf
        if self.task.metric is not None:
            return self.task.metric(outputs.cpu(), self.targets.cpu())
        if self.classifies:
            return int((outputs.argmax(1) == self.targets).sum()) / len(outputs)
        return -float(self.criterion(outputs, self.targets))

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


def _are_class_scores(outputs: torch.Tensor, targets: torch.Tensor) -> bool:
    if outputs.ndim != 2 or outputs.shape[1] < 2 or targets.ndim != 1:
        return False
    return (
        targets.dtype == torch.int64
        and 0 <= int(targets.min()) <= int(targets.max()) < outputs.shape[1]
    )


def _errors_and_margins(
    outputs: torch.Tensor, targets: torch.Tensor
) -> tuple[NDArray[np.bool_], NDArray[np.float32]]:
    column = targets[:, None]
    runner_up = outputs.scatter(1, column, -math.inf).amax(1)
    margins = outputs.gather(1, column)[:, 0].float() - runner_up.float()
    return (outputs.argmax(1) != targets).cpu().numpy(), margins.cpu().numpy()
