"""How a model's outputs become its score, on the server and in the lab."""

from typing import Any

import torch

from fedserve.errors import ConfigError
from fedserve.tasks.task import Task
from fedserve.validation.batches import each_tensor


def plain_outputs(outputs: Any) -> Any:
    logits = getattr(outputs, "logits", None)  # Hugging Face models wrap them
    return outputs if logits is None else logits


def are_class_scores(outputs: Any, targets: Any) -> bool:
    if not (isinstance(outputs, torch.Tensor) and isinstance(targets, torch.Tensor)):
        return False
    if outputs.ndim != 2 or outputs.shape[1] < 2 or targets.ndim != 1:
        return False
    return (
        targets.dtype == torch.int64
        and 0 <= int(targets.min()) <= int(targets.max()) < outputs.shape[1]
    )


def accuracy(outputs: torch.Tensor, targets: torch.Tensor) -> float:
    if not are_class_scores(outputs, targets):
        raise no_default_metric()
    return int((outputs.argmax(1) == targets).sum()) / len(outputs)


def score_outputs(task: Task, outputs: Any, targets: Any, classifies: bool) -> float:
    """The task's metric, else accuracy for classes, else the negated loss."""
    if task.metric is not None:
        return float(task.metric(*each_tensor(torch.Tensor.cpu, (outputs, targets))))
    if task.loss is not None and not classifies:
        return -float(task.loss(outputs, targets))
    return accuracy(plain_outputs(outputs), targets)


def no_default_metric() -> ConfigError:
    return ConfigError(
        "the default metric, accuracy, needs one output per class and targets that are "
        "class numbers from 0; for anything else give the task a `metric` or a `loss`"
    )
