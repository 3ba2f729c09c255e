"""The CUDA back end."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedserve.errors import ConfigError
from fedserve.kernels.base import Backend, Row, RowStore, UpdateMatrix, Vector
from fedserve.kernels.cuda.card import (
    TARGET_BLOCKS,
    Card,
    alignment_flag,
    ceil_div,
    checked_address,
)
from fedserve.kernels.cuda.catalogue import FIRST_NON_FINITE, THREADS, kernels_up_to
from fedserve.kernels.cuda.host_store import HostRowStore
from fedserve.kernels.cuda.matrix import CudaMatrix, require_sortable
from fedserve.kernels.cuda.room import has_room, make_way_for_torch, require_working_room
from fedserve.kernels.cuda.store import CudaRowStore
from fedserve.kernels.cuda.tiles import TiledMatrix, needs_tiles

log = logging.getLogger("fedserve")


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

    def matrix(self, rows: Sequence[Row] | Any) -> UpdateMatrix:
        """A 2-D array lies on the card whatever room there is, so it needs no tiles."""
        with self.card.active() as cupy:
            if isinstance(rows, cupy.ndarray) or not needs_tiles(rows):
                return CudaMatrix(self, self.card, rows)
            return TiledMatrix(self, self.card, rows)

    def require_room(self, rows: int, columns: int) -> None:
        """Rows that do not fit stay on the host, and need room only for their tiles."""
        require_working_room(self.card, rows, columns)

    def has_room(self, rows: int, columns: int) -> bool:
        return has_room(self.card, rows, columns)

    def row_store(
        self, rows: int, columns: int, *, memory_budget: int | None, spill_dir: Path
    ) -> RowStore:
        require_sortable(rows)
        self.require_room(rows, columns)
        with self.card.active():
            for kernel in kernels_up_to(rows):  # so that no round waits for the compiler
                self.card.function(kernel)
        is_in_budget = memory_budget is None or 4 * rows * columns <= memory_budget
        if is_in_budget and self.has_room(rows, columns):
            return CudaRowStore(self.card, rows, columns)
        log.info(
            "%d updates of %d values do not fit %s, so they stay on the host and cross in tiles",
            *(rows, columns, "on the card" if is_in_budget else "in memory_budget_mb"),
        )
        return HostRowStore(rows, columns, memory_budget, spill_dir)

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

        make_way_for_torch(self.card, len(vector))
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
