"""CIFAR-10 (Krizhevsky, 2009), from its binary distribution, with Study A's CNN."""

from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from fedserve.errors import DataError
from fedserve.tasks.cache import Arrays
from fedserve.tasks.dataset import Examples, SimulationTask, TaskData
from fedserve.tasks.sources import DEFAULT_FOLDER, Files, Source, expected_files
from fedserve.tasks.splits import divide, split
from fedserve.tasks.training import glorot, train_sgd

CLASSES = 10
_CLIENTS = 100
_RECORD_BYTES = 1 + 3 * 32 * 32
_FILES = (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin")


class CifarCnn(nn.Module):
    """1,250,858 parameters. Takes (count, 3, 32, 32) pixels from 0 to 255."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 32, 3, padding=1)
        self.conv2 = nn.Conv2d(32, 32, 3)
        self.conv3 = nn.Conv2d(32, 64, 3, padding=1)
        self.conv4 = nn.Conv2d(64, 64, 3)
        self.dense1 = nn.Linear(2304, 512)
        self.dense2 = nn.Linear(512, CLASSES)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        x = (pixels / 255).to(memory_format=torch.channels_last)
        for first, second in (self.conv1, self.conv2), (self.conv3, self.conv4):
            x = functional.max_pool2d(second(first(x).relu_()), 2).relu_()
            x = functional.dropout(x, 0.25, self.training)
        x = self.dense1(x.permute(0, 2, 3, 1).flatten(1)).relu_()
        return self.dense2(functional.dropout(x, 0.5, self.training))


def _parse(files: Files) -> Arrays:
    batches = []
    for name, content in expected_files(files, _FILES).items():
        if not content or len(content) % _RECORD_BYTES:
            raise DataError(f"{name} is not a whole number of {_RECORD_BYTES}-byte records")
        batches.append(np.frombuffer(content, np.uint8).reshape(-1, _RECORD_BYTES))
        if batches[-1][:, 0].max() >= CLASSES:
            raise DataError(f"{name} has a label above {CLASSES - 1}")
    records = np.concatenate(batches)
    return {
        "pixels": records[:, 1:].reshape(-1, 3, 32, 32),
        "labels": records[:, 0].astype(np.int64),
        "is_test": np.arange(len(records)) >= len(records) - len(batches[-1]),
    }


SOURCE = Source(
    task="cifar10",
    archives=("cifar-10-binary*.tar*",),
    select=lambda names: [name for name in names if name.name.lower() in _FILES],
    parse=_parse,
    fetch="https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
)


def make_task(
    seed: int = 0, data_dir: Path = DEFAULT_FOLDER, validation_size: int | None = None
) -> SimulationTask:
    def read() -> tuple[Examples, TaskData]:
        arrays = SOURCE.load(data_dir)
        rows = split(arrays["is_test"], validation_size, seed)
        return divide(Examples(arrays["pixels"], arrays["labels"]), rows, CLASSES)

    validation, data = read()
    return SimulationTask(
        model=glorot(CifarCnn()),
        validation=validation,
        train=train_sgd,
        config={"learning_rate": 0.01, "local_epochs": 5, "batch_size": 10},
        client_examples=max(1, data.train.size // _CLIENTS),
        data=lambda: read()[1],
        clients=_CLIENTS,
        rounds=1000,
    )
