"""Fits a task's model, its held-out data and its functions together, by trying them on a sample."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from fedserve.errors import ConfigError, device_errors
from fedserve.kernels.base import Backend
from fedserve.seeding import seeded
from fedserve.tasks.task import Task
from fedserve.tensors.layout import Layout
from fedserve.validation.batches import Batch, tensors_in
from fedserve.validation.calling import argument_names, find_call
from fedserve.validation.data import HeldOutData
from fedserve.validation.metric import are_class_scores, no_default_metric, plain_outputs
from fedserve.validation.replica import Replica

Function = Callable[[Any, Any], Any]


class Pairing:
    """`task` has a `metric` and a `loss` that take what `outputs` gives."""

    def __init__(self, task: Task, layout: Layout, backend: Backend, seed: int) -> None:
        self.task, self.replica = task, Replica(task.model, layout, backend)
        device = backend.name if self.replica.is_module else "cpu"
        if isinstance(task.loss, torch.nn.Module):  # it may hold class weights
            self.task = replace(task, loss=copy.deepcopy(task.loss).to(device))
        with seeded(seed, device), torch.no_grad():
            self.data = HeldOutData(task.validation, layout, device)
            sample = self.data.take(slice(min(2, self.data.batch_size)))
            outputs = self._first_outputs(sample)
            self.classifies = self._classifies(outputs, sample.targets)
            self._fit_functions(outputs, sample.targets)
            self._try_channels_last(sample)
            if self.replica.is_module:
                self._check_independence(sample)
        if not (self.classifies or task.evaluate or task.metric or self.task.loss):
            raise no_default_metric()

    def outputs(self, batch: Batch) -> Any:
        """Of the model that the replica holds."""
        outputs = self._call(_with_labels(batch) if self._passes_labels else batch.inputs)
        if self.task.loss is _own_loss and not self.task.metric:
            return SimpleNamespace(loss=outputs.loss)
        return plain_outputs(outputs) if self._unwraps else outputs

    def _first_outputs(self, sample: Batch) -> Any:
        """Hugging Face's models may need the labels to decode, or to supply a loss that we lack."""
        model, outputs, self._passes_labels = self.replica.model, None, False
        takes_labels = isinstance(sample.inputs, Mapping) and "labels" in argument_names(model)
        try:
            self._call = find_call(model, sample.inputs)
            outputs = self._call(sample.inputs)
            if not takes_labels or self.task.loss or self._classifies(outputs, sample.targets):
                return outputs
        except ConfigError:
            if not takes_labels:
                raise
        call = find_call(model, _with_labels(sample))
        labelled = call(_with_labels(sample))
        if outputs is None or _has_loss(labelled):
            self._call, self._passes_labels, outputs = call, True, labelled
        return outputs

    def _classifies(self, outputs: Any, targets: Any) -> bool:
        logits, classes = plain_outputs(outputs), self.data.target_range
        if not (classes and are_class_scores(logits, targets)):
            return False
        return classes[0] >= 0 and classes[1] < logits.shape[1]

    def _fit_functions(self, outputs: Any, targets: Any) -> None:
        """`metric` and `loss` get the logits of a model that wraps them, unless they unwrap."""
        given = {key: getattr(self.task, key) for key in ("metric", "loss")}
        on_logits = {
            key: function
            for key, function in given.items()
            if function and not _wants_wrapper(function, outputs, targets)
        }
        if _has_loss(outputs) and not (self.classifies or self.task.loss):
            given["loss"] = _own_loss
        self._unwraps = len(on_logits) == sum(map(bool, given.values()))
        if not self._unwraps:
            given |= {key: _unwrapping(function) for key, function in on_logits.items()}
        self.task = replace(self.task, **given)

    def _check_independence(self, sample: Batch) -> None:
        """A copy that still reaches the original's weights would get every score wrong."""
        with torch.enable_grad():
            pending: list[Any] = [tensor.grad_fn for tensor in tensors_in(self.outputs(sample))]
        originals = {id(x): name for name, x in self.task.model.named_parameters()}
        seen: set[Any] = {None}
        while pending:
            if (step := pending.pop()) not in seen:
                seen.add(step)
                pending += [earlier for earlier, _ in step.next_functions]
                if name := originals.get(id(getattr(step, "variable", None))):
                    raise ConfigError(
                        f"a copy of the task's model still uses the original's {name!r}; have its "
                        "hooks and functions reach the weights through the module that they get"
                    )

    def _try_channels_last(self, sample: Batch) -> None:
        """Twice as fast, if the model allows it."""
        parameters = self.replica.model.parameters() if self.replica.is_module else ()
        if kernels := [weight for weight in parameters if weight.ndim == 4]:
            for kernel in kernels:
                kernel.data = kernel.data.to(memory_format=torch.channels_last)
            try:
                with device_errors():
                    self.outputs(sample)
            except RuntimeError:  # `view` on an activation
                for kernel in kernels:
                    kernel.data = kernel.data.clone(memory_format=torch.contiguous_format)


def _with_labels(batch: Batch) -> dict[str, Any]:
    return {**batch.inputs, "labels": batch.targets}


def _has_loss(outputs: Any) -> bool:
    return isinstance(getattr(outputs, "loss", None), torch.Tensor)


def _own_loss(outputs: Any, _: object) -> Any:
    return outputs.loss


def _unwrapping(function: Function) -> Function:
    return lambda outputs, targets: function(plain_outputs(outputs), targets)


def _wants_wrapper(function: Function, outputs: Any, targets: Any) -> bool:
    """On so few examples, a metric such as AUC may fail whichever it gets."""
    if plain_outputs(outputs) is outputs:
        return False
    misreads = []
    for form in (plain_outputs(outputs), outputs):
        try:
            function(form, targets)
            return form is outputs
        except Exception as error:
            misreads.append(isinstance(error, AttributeError | IndexError))
    return misreads == [True, False]
