"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; MIT licence) with a small CNN."""

from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from fedserve.tasks.dataset import SimulationTask, TaskData, hold_out
from fedserve.tasks.fashion_mnist_files import CLASSES, MINI_FOLDER, find_folder, read_split
from fedserve.tasks.training import glorot, train_sgd


class FashionCnn(nn.Module):
    """34,826 parameters. Takes (count, 1, 28, 28) pixels from 0 to 255."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 32, 3)
        self.conv2 = nn.Conv2d(32, 64, 3)
        self.dense = nn.Linear(1600, CLASSES)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        # The last two rows and columns reach only values that the second pooling drops.
        x = (pixels[:, :, :26, :26] / 255).to(memory_format=torch.channels_last)
        # ReLU commutes with max pooling, and has a quarter of the work after it.
        x = functional.max_pool2d(self.conv1(x), 2).relu_()
        x = functional.max_pool2d(self.conv2(x), 2).relu_()
        x = x.permute(0, 2, 3, 1).flatten(1)
        return self.dense(_drop_half(x) if self.training else x)


def _drop_half(x: torch.Tensor) -> torch.Tensor:
    """Dropout 0.5 with eight values to a random draw: nn.Dropout takes a tenth of a step."""
    draws = torch.empty(x.numel() // 8, dtype=torch.int64, device=x.device).random_()
    return x * (draws.view(torch.uint8).view(x.shape) & 2)


def make_task(
    seed: int = 0, data_dir: Path | None = None, validation_size: int = 5000
) -> SimulationTask:
    return _task(find_folder(data_dir), seed, validation_size, clients=100)


def make_mini_task(seed: int = 0, validation_size: int = 500) -> SimulationTask:
    """The sample that ships with the package: 6,000 training and 1,000 test images."""
    return _task(MINI_FOLDER, seed, validation_size, clients=20)


def _task(folder: Path, seed: int, validation_size: int, clients: int) -> SimulationTask:
    train = read_split(folder, "train")
    held_out, rest = hold_out(train.size, validation_size, seed)
    return SimulationTask(
        model=glorot(FashionCnn()),
        validation=train.take(held_out),
        train=train_sgd,
        config={"learning_rate": 0.1, "local_epochs": 5, "batch_size": 10},
        client_examples=max(1, len(rest) // clients),
        data=lambda: TaskData(
            read_split(folder, "train").take(rest), read_split(folder, "t10k"), CLASSES
        ),
        clients=clients,
    )
