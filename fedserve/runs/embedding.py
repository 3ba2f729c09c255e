"""What only a program that embeds the server can give a run; no config or client can."""

from collections.abc import Mapping
from dataclasses import dataclass

from fedserve.kernels.base import Backend
from fedserve.store.disk import Disk
from fedserve.tasks.task import Task


@dataclass(frozen=True)
class Embedding:
    task: Task | None = None
    roster: Mapping[str, int | None] | None = None
    stepped: bool = False
    backend: Backend | None = None
    disk: Disk | None = None
    noise_seed: int | None = None
