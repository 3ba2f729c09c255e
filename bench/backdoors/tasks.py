"""FEMNIST and CIFAR-10 with networks so small that a run takes about a minute."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from fedserve.tasks import cifar10, femnist
from fedserve.tasks.dataset import SimulationTask
from fedserve.tasks.training import glorot


class _Scaled(nn.Sequential):
    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return super().forward((pixels / 255).to(memory_format=torch.channels_last))


def handwriting(data_dir: Path, validation_size: int, seed: int = 0) -> SimulationTask:
    model = _Scaled(
        *(nn.Conv2d(1, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(800, femnist.CLASSES)),
    )
    config = {"learning_rate": 0.1, "local_epochs": 2, "batch_size": 16}
    task = femnist.make_task(seed, data_dir, validation_size)
    return replace(task, model=glorot(model), config=config)


def photographs(data_dir: Path, validation_size: int, seed: int = 0) -> SimulationTask:
    model = _Scaled(
        *(nn.Conv2d(3, 16, 3), nn.MaxPool2d(2), nn.GroupNorm(4, 16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3), nn.MaxPool2d(2), nn.GroupNorm(4, 32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(1152, cifar10.CLASSES)),
    )
    config = {"learning_rate": 0.03, "local_epochs": 1, "batch_size": 16}
    task = cifar10.make_task(seed, data_dir, validation_size)
    return replace(task, model=glorot(model), config=config, clients=30, client_examples=None)
