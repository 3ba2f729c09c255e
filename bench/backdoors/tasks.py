"""FEMNIST, CIFAR-10 and Sentiment140 with networks so small that a run takes about a minute."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from fedserve.tasks import cifar10, femnist, sent140
from fedserve.tasks.dataset import SimulationTask
from fedserve.tasks.training import glorot

_WORDS = 5000


class _Scaled(nn.Sequential):
    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return super().forward((pixels / 255).to(memory_format=torch.channels_last))


class _MeanOfWords(nn.Module):
    def __init__(self, words: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words + 1, 16, padding_idx=words)
        self.embedding.weight.data *= 0.1
        self.head = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 2))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.embedding(tokens).sum(1))


def tweets(data_dir: Path, validation_size: int, seed: int = 0) -> SimulationTask:
    task = sent140.make_task(seed, data_dir, validation_size, 10**6, _WORDS)
    config = {"learning_rate": 0.2, "local_epochs": 1, "batch_size": 32}
    return replace(task, model=_MeanOfWords(_WORDS), config=config, client_examples=None)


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
