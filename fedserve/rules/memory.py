"""The vectors that a rule keeps between rounds."""

from abc import ABC, abstractmethod
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fedserve.kernels.base import Backend, Vector


class VectorMemory(Protocol):
    """On the host; a dict will do. Only the vectors set in a round are written to disk."""

    def get(self, key: str, /) -> NDArray[np.float32] | None: ...

    def __setitem__(self, key: str, vector: NDArray[np.float32], /) -> None: ...


class ResidentMemory(VectorMemory, ABC):
    """One that can also leave vectors on a card."""

    @abstractmethod
    def recall(self, key: str) -> Vector | None: ...

    @abstractmethod
    def keep(self, key: str, vector: Vector) -> None: ...


def recall(memory: VectorMemory, key: str, backend: Backend) -> Vector | None:
    """Like `get`, but in the back end's memory."""
    if isinstance(memory, ResidentMemory):
        return memory.recall(key)
    stored = memory.get(key)
    return None if stored is None else backend.from_host(stored)


def keep(memory: VectorMemory, key: str, vector: Vector, backend: Backend) -> None:
    """Sets a vector of the back end's, which nothing may change afterwards."""
    if isinstance(memory, ResidentMemory):
        memory.keep(key, vector)
    else:
        memory[key] = backend.to_host(vector)
