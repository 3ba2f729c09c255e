"""What a task adds in order to be simulated: its clients' data, test data and usual sizes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedserve.errors import ConfigError
from fedserve.tasks.task import Task

Rows = NDArray[np.intp]


class Examples(NamedTuple):
    """Images are uint8, (count, channels, height, width): the model scales them itself."""

    inputs: NDArray[Any]
    targets: NDArray[Any]

    @property
    def size(self) -> int:
        return len(self.targets)

    def take(self, rows: Rows) -> "Examples":
        """A copy of the given rows."""
        return Examples(self.inputs[rows], self.targets[rows])


@dataclass(frozen=True)
class TaskData:
    train: Examples
    """Everything that the clients hold. It shares no example with validation or test data."""
    test: Examples
    classes: int | None = None
    """Targets are int64 from 0 to classes - 1. None: the targets are not classes."""
    groups: Mapping[str, Rows] | None = None
    """Natural clients (writers, accounts, hospitals): name -> their rows of `train`."""


@dataclass(frozen=True, kw_only=True)
class SimulationTask(Task):
    data: Callable[[], TaskData]
    """Called once by a simulation and never by a server, so it should load, not hold, the data."""
    clients: int | None = None
    """None: every natural group, or 100 where there are none."""
    clients_per_round: int = 10
    rounds: int = 100


def hold_out(total: int, size: int, seed: int) -> tuple[Rows, Rows]:
    """Splits range(total) at random into `size` validation rows and the rest, each ascending."""
    if not 0 < size < total:
        raise ConfigError(f"validation_size must be from 1 to {total - 1}, not {size}")
    order = np.random.default_rng(seed).permutation(total)
    return np.sort(order[:size]), np.sort(order[size:])
