"""A LightningModule that tells the points outside a circle from those inside."""

import logging
from collections.abc import Mapping
from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import fedserve

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


class Rings(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layers(inputs)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.2)


def points(seed: int) -> tuple[Tensor, Tensor]:
    inputs = torch.randn(500, 2, generator=torch.Generator().manual_seed(seed))
    return inputs, (inputs.norm(dim=1) > 1.2).long()


def train(model: Rings, inputs: Tensor, targets: Tensor, config: Mapping[str, Any]) -> None:
    """A Trainer for each round, since one that has done its epochs trains no more."""
    trainer = lightning.Trainer(max_epochs=config["epochs"], accelerator="cpu", barebones=True)
    trainer.fit(model, DataLoader(TensorDataset(inputs, targets), 25, shuffle=True))


def make_task() -> fedserve.Task:
    return fedserve.Task(Rings(), TensorDataset(*points(100)), train=train, config={"epochs": 2})
