"""A linear classifier of handwritten digits, as a dict of NumPy arrays."""

from typing import Any

import numpy as np
from sklearn.datasets import load_digits

import fedserve

IMAGES, LABELS = load_digits(return_X_y=True)


def part(index: int) -> tuple[Any, Any]:
    """Parts 0 to 2 are the sites', 3 is the server's, and 4 is for testing."""
    return IMAGES[index::5] / 16, LABELS[index::5]


def make_model() -> dict[str, Any]:
    return {"coef": np.zeros((10, 64)), "intercept": np.zeros(10)}


def accuracy(model: dict[str, Any], images: Any, labels: Any) -> float:
    return float(np.mean((images @ model["coef"].T + model["intercept"]).argmax(1) == labels))


def make_task() -> fedserve.Task:
    """With `evaluate`, the default rule is the ensemble."""
    return fedserve.Task(make_model(), evaluate=lambda model: accuracy(model, *part(3)))
