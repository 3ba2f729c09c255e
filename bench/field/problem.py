"""A federation to play: the server's task, the sites' data, and what only the sites know."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import nn

from fedserve.tasks.dataset import Examples
from fedserve.tasks.task import Task

Array = NDArray[Any]
Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_OPTIMISERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": torch.optim.SGD,
    "momentum": partial(torch.optim.SGD, momentum=0.9),
    "adamw": partial(torch.optim.AdamW, fused=True),
}


def constant(progress: float) -> float:
    return 1.0


def cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def warm_up(progress: float) -> float:
    return min(1.0, 0.1 + 3 * progress)


@dataclass(frozen=True)
class Problem:
    task: Task
    sites: Sequence[Examples]
    tests: Sequence[Examples]
    """One for all; or, with `local` tensors, one for each site."""
    rounds: int
    wrong_labels: Callable[[Array, Generator], Array]
    wrong_units: Callable[[Array], Array]
    classes: int | None = None
    per_round: int | None = None
    enrolled: bool = False
    schedule: Callable[[float], float] = constant
    """The share of the run that is done -> the factor on the sites' learning rate."""
    privacy: tuple[float, float] | None = None
    """Each site clips its update to this length, and adds this multiple of it to every value."""
    local: Sequence[str] = ()
    """Prefixes of the tensors that each site keeps to itself."""


def make_task(
    model: nn.Module,
    validation: Examples,
    optimiser: str,
    rate: float,
    batch_size: int,
    epochs: int = 1,
    loss: Loss | None = None,
    metric: Callable[[Any, Any], float] | None = None,
) -> Task:
    config = {"optimiser": optimiser, "rate": rate, "batch_size": batch_size, "epochs": epochs}
    train = partial(_train, loss=loss or nn.functional.cross_entropy)
    return Task(model, validation, metric, loss, train=train, config=config)


def _train(
    model: nn.Module, inputs: Any, targets: Any, config: Mapping[str, Any], loss: Loss
) -> None:
    inputs, targets = torch.as_tensor(inputs), torch.as_tensor(targets)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = _OPTIMISERS[config["optimiser"]](trained, lr=config["rate"])
    model.train()
    for _ in range(config["epochs"]):
        for rows in torch.randperm(len(targets)).split(config["batch_size"]):
            optimiser.zero_grad()
            loss(model(inputs[rows]), targets[rows]).backward()
            optimiser.step()


def mlp(inputs: int, width: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))


def r_squared(outputs: torch.Tensor, targets: torch.Tensor) -> float:
    return 1 - float(nn.functional.mse_loss(outputs, targets) / targets.var())


def carve(examples: Examples, sizes: Sequence[int], order: Array) -> list[Examples]:
    """Consecutive parts of `order` with the given sizes, and then the rest."""
    return [examples.take(rows) for rows in np.split(order, np.cumsum(sizes))]


def joined(parts: Sequence[Examples]) -> Examples:
    return Examples(*map(np.concatenate, zip(*parts, strict=True)))


def other_classes(classes: int) -> Callable[[Array, Generator], Array]:
    return lambda targets, random: (targets + random.integers(1, classes, len(targets))) % classes


def negated(targets: Array, random: Generator) -> Array:
    return -targets


def inverted(targets: Array, random: Generator) -> Array:
    return 1 - targets


def unscaled(inputs: Array) -> Array:
    """As if the site had skipped standardising."""
    return 10 * inputs.astype(np.float32) + 20
