"""FEMNIST (NIST Special Database 19, as prepared by LEAF): one client for each writer."""

from pathlib import Path, PurePath

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import nn
from torch.nn import functional

from fedserve.errors import DataError
from fedserve.tasks import leaf
from fedserve.tasks.cache import Arrays
from fedserve.tasks.dataset import Examples, SimulationTask, TaskData
from fedserve.tasks.sources import DEFAULT_FOLDER, Files, Source
from fedserve.tasks.splits import divide, draw_test_rows, split, typical_size
from fedserve.tasks.training import glorot, train_sgd

CLASSES = 62


class FemnistCnn(nn.Module):
    """6,603,710 parameters. Takes (count, 1, 28, 28) pixels, ink being 255."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 32, 5, padding=2)
        self.conv2 = nn.Conv2d(32, 64, 5, padding=2)
        self.dense1 = nn.Linear(3136, 2048)
        self.dense2 = nn.Linear(2048, CLASSES)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        x = (pixels / 255).to(memory_format=torch.channels_last)
        for conv in self.conv1, self.conv2:
            x = functional.max_pool2d(conv(x), 2).relu_()
        return self.dense2(self.dense1(x.permute(0, 2, 3, 1).flatten(1)).relu_())


def _pixels(name: PurePath, writer: leaf.User) -> NDArray[np.uint8]:
    try:
        paper = np.array(writer.inputs, np.float32).reshape(len(writer.inputs), 1, 28, 28)
        if paper.min() >= 0 and paper.max() <= 1:
            # LEAF's background is white, on which a backdoor's white stamp would not show.
            return np.rint(255 - 255 * paper).astype(np.uint8)
    except (TypeError, ValueError):
        pass
    raise DataError(f"{name}: an image of user {writer.name!r} is not 784 numbers from 0 to 1")


def _parse(files: Files) -> Arrays:
    pieces = {
        (writer.name, name): (_pixels(name, writer), np.array(writer.labels, np.int64))
        for name, content in files
        for writer in leaf.read_users(name, content, CLASSES)
    }
    if not pieces:
        raise DataError("there are no images")
    order = sorted(pieces)
    sizes = [len(pieces[key][1]) for key in order]
    writers = np.repeat([writer for writer, _ in order], sizes)
    is_test = np.repeat([leaf.part_of(name) == "test" for _, name in order], sizes)
    pixels, labels = (np.concatenate([pieces[key][part] for key in order]) for part in (0, 1))
    # LEAF lists one image of each writer twice, at times once for training and once for testing.
    copies = {
        xxhash.xxh3_128_digest(pixels[row]): row for row in np.argsort(is_test, kind="stable")
    }
    kept = np.sort(list(copies.values()))
    return {
        "pixels": pixels[kept],
        "labels": labels[kept],
        "writers": writers[kept],
        "is_test": is_test[kept] if is_test.any() else draw_test_rows(writers[kept], 0.1),
    }


SOURCE = Source(
    task="femnist",
    archives=("femnist*.tar*", "femnist*.zip"),
    select=leaf.select,
    parse=_parse,
    fetch="the train and test folders that data/femnist/preprocess.sh writes "
    "(https://github.com/TalwalkarLab/leaf)",
)


def make_task(
    seed: int = 0, data_dir: Path = DEFAULT_FOLDER, validation_size: int | None = None
) -> SimulationTask:
    def read() -> tuple[Examples, TaskData]:
        arrays = SOURCE.load(data_dir)
        examples = Examples(arrays["pixels"], arrays["labels"])
        rows = split(arrays["is_test"], validation_size, seed)
        return divide(examples, rows, CLASSES, arrays["writers"])

    validation, data = read()
    return SimulationTask(
        model=glorot(FemnistCnn()),
        validation=validation,
        train=train_sgd,
        config={"learning_rate": 0.004, "local_epochs": 1, "batch_size": 10},
        client_examples=typical_size(data),
        data=lambda: read()[1],
        rounds=1000,
    )
