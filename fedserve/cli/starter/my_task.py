"""Your model, data and training. Replace the first three functions with your own."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

import fedserve

EXAMPLES_PER_SITE = 400


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))


def load_data(owner: str, count: int = EXAMPLES_PER_SITE) -> tuple[Tensor, Tensor]:
    """A toy problem, with other points for each owner: does a point lie outside a circle?"""
    points = torch.randn(
        count, 2, generator=torch.Generator().manual_seed(zlib.crc32(owner.encode()))
    )
    return points, (points.norm(dim=1) > 1.2).long()


def train(model: nn.Module, inputs: Tensor, targets: Tensor, config: Mapping[str, Any]) -> None:
    """One round of a site's work."""
    optimizer = torch.optim.SGD(model.parameters(), lr=config["learning_rate"])
    model.train()
    for _ in range(config["local_epochs"]):
        for batch in torch.randperm(len(targets)).split(config["batch_size"]):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs[batch]), targets[batch]).backward()
            optimizer.step()


def make_task() -> fedserve.Task:
    """What the server knows. Only the model is required; the rest allows stronger rules."""
    return fedserve.Task(
        model=make_model(),
        validation=load_data("server", 1000),
        train=train,
        client_examples=EXAMPLES_PER_SITE,
    )
