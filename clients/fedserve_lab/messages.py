"""What passes between a simulation and its client processes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedserve.tasks.dataset import Examples
from fedserve_lab.attacks.base import Attack


@dataclass(frozen=True)
class Work:
    client_id: str
    shard: Examples | None
    """None: fetch the model but do not train it."""
    seed: int
    config: dict[str, Any]
    """Where this client departs from the round's training settings."""
    submit_as: int | None
    """The example count to submit with at once. None: hold the update until told."""
    report_update: bool
    attacks: list[Attack]
    """Those that change how it trains."""


@dataclass(frozen=True)
class Trained:
    update: NDArray[np.float32] | None
    seconds: float


@dataclass(frozen=True)
class Predictions:
    plain: list[NDArray[Any]]
    """The outputs for each batch of the test data."""
    triggered: list[NDArray[Any]]
    seconds: float
