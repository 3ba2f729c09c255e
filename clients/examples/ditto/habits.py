"""Toy data on which the sites mostly agree, but each has a threshold of its own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

import fedserve

FEATURES, THRESHOLDS = 10, (-2.5, 0.0, 2.5)


def make_model() -> nn.Module:
    return nn.Linear(FEATURES, 2)


def load_data(site: int, count: int) -> tuple[Tensor, Tensor]:
    inputs = torch.randn(count, FEATURES)
    return inputs, (inputs.sum(1) > THRESHOLDS[site]).long()


def train(
    model: nn.Module,
    inputs: Tensor,
    targets: Tensor,
    config: Mapping[str, Any],
    towards: nn.Module | None = None,
) -> None:
    """With `towards`, the loss also grows with the distance from that model."""
    optimizer = torch.optim.SGD(model.parameters(), lr=config["learning_rate"])
    for _ in range(config["steps"]):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), targets)
        if towards is not None:
            pairs = zip(model.parameters(), towards.parameters(), strict=True)
            loss += config["pull"] / 2 * sum((own - x.detach()).square().sum() for own, x in pairs)
        loss.backward()
        optimizer.step()


def make_task() -> fedserve.Task:
    return fedserve.Task(make_model())
