"""The CUDA back end."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedserve.errors import ConfigError
from fedserve.kernels.base import Backend, RowStore, UpdateMatrix, Vector
from fedserve.kernels.cuda.card import (
    TARGET_BLOCKS,
    Card,
    alignment_flag,
    ceil_div,
    checked_address,
)
from fedserve.kernels.cuda.catalogue import FIRST_NON_FINITE, THREADS, kernels_up_to
from fedserve.kernels.cuda.matrix import CudaMatrix, require_sortable
from fedserve.kernels.cuda.store import CudaRowStore, require_room


class CudaBackend(Backend):
    """Usable from any thread: each call makes the card current on the thread that makes it."""

    def __init__(self, cupy: Any, index: int) -> None:
        self.name = f"cuda:{index}"
        self.card = Card(cupy, index)

    @property
    def xp(self) -> ModuleType:  # type: ignore[override]
        with self.card.active() as cupy:
            return cupy

    def describe(self) -> str:
        return f"cuda:{self.card.index}: {self.card.description}"

    def matrix(self, rows: Sequence[Vector] | Any) -> UpdateMatrix:
        with self.card.active():
            return CudaMatrix(self, self.card, rows)

    def require_room(self, rows: int, columns: int) -> None:
        require_room(self.card, rows, columns)

    def row_store(
        self, rows: int, columns: int, *, memory_budget: int | None, spill_dir: Path
    ) -> RowStore:
        require_sortable(rows)
        with self.card.active():
            for kernel in kernels_up_to(rows):  # so that no round waits for the compiler
                self.card.function(kernel)
        return CudaRowStore(self.card, rows, columns, memory_budget)

    def first_non_finite(self, vector: Vector) -> int | None:
        d = len(vector)
        if d == 0:
            return None
        with self.card.active() as cupy:
            aligned = alignment_flag([checked_address(vector, d, self.card)])
            first = cupy.asarray(np.array([d], dtype=np.uint64))
            grid = (min(ceil_div(d, 4 * THREADS), TARGET_BLOCKS),)
            self.card.launch(FIRST_NON_FINITE, grid, vector, d, aligned, first)
            index = int(first.get()[0])
        return index if index < d else None

    def from_host(self, array: NDArray[np.float32]) -> Vector:
        with self.card.active() as cupy:
            return cupy.asarray(np.asarray(array, np.float32), order="C", blocking=True)

    def to_host(self, vector: Vector) -> NDArray[np.float32]:
        with self.card.active():
            return vector.get()

    # In a DLPack exchange the receiver names its current stream, and the giver makes that stream
    # wait for its own.
    def to_torch(self, vector: Vector) -> Any:
        import torch

        with self.card.active():
            return torch.from_dlpack(vector)

    def from_torch(self, tensor: Any) -> Vector:
        with self.card.active() as cupy:
            return cupy.from_dlpack(tensor.detach())

    def adopt(self, array: Any) -> Any:
        """A caller's CuPy array as float32 with contiguous rows, copied only if it is not."""
        if array.dtype.kind == "c":
            raise ConfigError(f"updates must hold real numbers, not {array.dtype}")
        with self.card.active():
            if array.dtype == np.float32 and array.strides[-1:] == (4,):
                return array
            return array.astype(np.float32, order="C")
