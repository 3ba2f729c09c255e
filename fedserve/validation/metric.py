"""How a model's outputs become its score, on the server and in the lab."""

import torch

from fedserve.errors import ConfigError
from fedserve.tasks.task import Task


def plain_outputs(outputs: torch.Tensor) -> torch.Tensor:
    return getattr(outputs, "logits", outputs)  # Hugging Face models wrap them


def are_class_scores(outputs: torch.Tensor, targets: torch.Tensor) -> bool:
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


def score_outputs(task: Task, outputs: torch.Tensor, targets: torch.Tensor) -> float:
    """The task's metric, else accuracy for classes, else the negated loss."""
    if task.metric is not None:
        return float(task.metric(outputs.cpu(), targets.cpu()))
    if task.loss is not None and not are_class_scores(outputs, targets):
        return -float(task.loss(outputs, targets))
    return accuracy(outputs, targets)


def no_default_metric() -> ConfigError:
    return ConfigError(
        "the default metric, accuracy, needs one output per class and targets that are "
        "class numbers from 0; for anything else give the task a `metric` or a `loss`"
    )
