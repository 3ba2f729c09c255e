"""The suite's tasks."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from bench.field import images, tabular, tokens
from bench.field.problem import Problem
from fedserve.seeding import seeded


class Entry(NamedTuple):
    build: Callable[[Generator, Path | None], Problem]
    needs_samples: bool = False
    set_aside: bool = False
    """Not run while the rules were designed."""


TASKS = {
    "friedman": Entry(tabular.friedman),
    "friedman-enrolled": Entry(tabular.friedman_enrolled),
    "diabetes": Entry(tabular.diabetes),
    "hospitals": Entry(tabular.hospitals, needs_samples=True),
    "hospitals-noised": Entry(tabular.hospitals_noised, needs_samples=True),
    "segmentation": Entry(images.segmentation),
    "segmentation-local": Entry(images.segmentation_local),
    "multi-label": Entry(images.multi_label),
    "screening": Entry(images.screening),
    "fashion": Entry(images.fashion),
    "fashion-pairs": Entry(images.fashion_pairs),
    "digits": Entry(images.digits),
    "text-lora": Entry(tokens.text_lora, needs_samples=True),
    "embeddings": Entry(tokens.embeddings),
    "handwriting": Entry(images.handwriting, needs_samples=True),
    "photographs": Entry(images.photographs, needs_samples=True, set_aside=True),
    "denoising": Entry(images.denoising, needs_samples=True, set_aside=True),
}


def build(name: str, seed: int, samples: Path | None) -> Problem:
    with seeded(seed):
        return TASKS[name].build(np.random.default_rng(seed), samples)
