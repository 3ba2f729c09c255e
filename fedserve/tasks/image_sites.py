"""Study A's medical set-up: a few sites train a small head on a frozen, pretrained VGG16."""

from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import nn

from fedserve.tasks import vgg16
from fedserve.tasks.dataset import Examples, Rows, SimulationTask, TaskData
from fedserve.tasks.image_sites_files import list_images, read_pixels
from fedserve.tasks.sources import DEFAULT_FOLDER
from fedserve.tasks.splits import draw_test_rows, rows_by_name, split
from fedserve.tasks.training import glorot, train_sgd


class Vgg16Head(nn.Module):
    """Takes (count, 3, side, side) pixels, which faults can change. Its state is the head."""

    def __init__(self, trunk: vgg16.Vgg16, side: int, classes: int) -> None:
        super().__init__()
        self.trunk = trunk
        self.dense1 = nn.Linear(vgg16.CHANNELS * (side // vgg16.STRIDE) ** 2, 512)
        self.dense2 = nn.Linear(512, classes)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.dense2(self.dense1(self.trunk.features(pixels)).relu_())


def make_task(
    seed: int = 0,
    data_dir: Path = DEFAULT_FOLDER / "image-sites",
    validation_size: int | None = None,
    image_size: Annotated[int, Field(ge=vgg16.STRIDE, le=1024)] = 256,
    weights: Path | None = None,
) -> SimulationTask:
    """`validation_size` counts patients; an image with no patient's folder is one."""
    folder = data_dir.expanduser()
    images = list_images(folder / "image-sites" if (folder / "image-sites").is_dir() else folder)
    classes, labels = np.unique([image.label for image in images], return_inverse=True)
    sites = np.array([image.site for image in images])
    _, first, patients = np.unique(
        [image.patient for image in images], return_index=True, return_inverse=True
    )
    is_test = draw_test_rows(sites[first], 0.2)
    train, validation, test = (
        np.flatnonzero(np.isin(patients, chosen))
        for chosen in split(is_test, validation_size, seed)
    )
    groups = rows_by_name(sites[train])

    def read(rows: Rows) -> Examples:
        pixels = read_pixels([images[row] for row in rows], image_size)
        return Examples(pixels, labels[rows].astype(np.int64))

    trunk = vgg16.Vgg16(weights or vgg16.download())
    return SimulationTask(
        model=glorot(Vgg16Head(trunk, image_size, len(classes))),
        validation=read(validation),
        train=train_sgd,
        config={"learning_rate": 0.001, "local_epochs": 1, "batch_size": 32},
        client_examples=len(train) // len(groups),
        data=lambda: TaskData(read(train), read(test), len(classes), groups),
        clients_per_round=len(groups),
    )
