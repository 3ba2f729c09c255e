"""Rows that stay on the host, because the card or the memory budget has no room for them."""

from __future__ import annotations

import mmap
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedserve.kernels.base import RowStore
from fedserve.kernels.cpu_store import CpuRowStore


@dataclass(frozen=True, eq=False)
class HostRow:
    values: NDArray[np.float32]
    store: HostRowStore

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, columns: slice) -> HostRow:
        return replace(self, values=self.values[columns])

    def __imul__(self, factor: float) -> HostRow:
        np.multiply(self.values, np.float32(factor), out=self.values)
        return self


class HostRowStore(RowStore):
    def __init__(self, rows: int, columns: int, memory_budget: int | None, spill_dir: Path) -> None:
        self._rows = CpuRowStore(rows, columns, memory_budget, spill_dir)
        self._limits = memory_budget, spill_dir

    def another(self, rows: int, columns: int) -> HostRowStore:
        """For a rule's second matrix, which spills as the first does."""
        return HostRowStore(rows, columns, *self._limits)

    def write(self, slot: int, byte_offset: int, data: memoryview) -> None:
        self._rows.write(slot, byte_offset, data)

    def decode(self, slot: int, columns: slice, data: memoryview, bits: int) -> bool:
        return self._rows.decode(slot, columns, data, bits)

    def row(self, slot: int) -> HostRow:
        return HostRow(self._rows.row(slot), self)

    def unmap_spilled_pages(self) -> None:
        """Those that have been read would otherwise stay in the process's resident memory."""
        if self._rows.spill is not None:
            self._rows.spill.madvise(mmap.MADV_DONTNEED)

    def close(self) -> None:
        self._rows.close()
