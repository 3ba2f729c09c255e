"""Rows for a round's uploads: in memory up to a budget, and in a nameless file past it."""

from __future__ import annotations

import mmap
import os
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np

from fedserve.errors import DeviceError
from fedserve.kernels.base import RowStore, Vector
from fedserve.kernels.codec import codec

_LINE = 64
_HUGE_PAGE = 2 << 20


class SpillFile(mmap.mmap):
    """An unlinked file with its space reserved, mapped so that its rows can be NumPy arrays.

    Uploads and kernels go through the descriptor instead, which keeps the pages out of the
    process's resident memory. The file lasts as long as any view of it.
    """

    descriptor: int
    location: tuple[int, int, int]
    """Address, size and descriptor, as the kernels want them."""

    @classmethod
    def reserve(cls, size: int, folder: Path) -> SpillFile:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                _reserve(file.fileno(), size)
                spill = cls(file.fileno(), size)
                spill.descriptor = os.dup(file.fileno())
        except OSError as error:
            raise DeviceError(
                f"cannot reserve {size / 1e6:,.0f} MB in {folder} for the updates that exceed "
                f"the memory budget: {error.strerror}"
            ) from error
        weakref.finalize(spill, os.close, spill.descriptor)
        spill.location = (np.frombuffer(spill, np.uint8).ctypes.data, size, spill.descriptor)
        return spill

    def write_at(self, offset: int, data: memoryview) -> None:
        try:
            while data:
                written = os.pwrite(self.descriptor, data, offset)
                data, offset = data[written:], offset + written
        except OSError as error:
            raise DeviceError(f"cannot spill an update to disk: {error.strerror}") from error


def _reserve(descriptor: int, size: int) -> None:
    disk = os.fstatvfs(descriptor)
    free = disk.f_bavail * disk.f_frsize
    # A failing fallocate first fills the disk, which would hurt everything else that uses it.
    if size > free:
        raise OSError(0, f"only {free / 1e6:,.0f} MB are free")
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, size)
    else:
        os.ftruncate(descriptor, size)


def _untouched_memory(size: int) -> memoryview:
    """Zeroed pages that become resident only when they are written."""
    try:
        memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise DeviceError(
            f"cannot map {size / 1e6:,.0f} MB for a round's updates ({error.strerror}); "
            "set a memory budget, so that the rest spills to disk"
        ) from error
    if size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # the kernel may be built without huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


class CpuRowStore(RowStore):
    def __init__(self, rows: int, columns: int, memory_budget: int | None, spill_dir: Path) -> None:
        self._rows = rows
        self._columns = columns
        # An odd number of lines, so that one column of many rows does not share a cache set.
        self._stride = (-(-4 * columns // _LINE) | 1) * _LINE
        fitting = rows if memory_budget is None else memory_budget // max(4 * columns, 1)
        self._resident = min(rows, fitting)
        self._memory = _untouched_memory(self._resident * self._stride)
        spilled = (rows - self._resident) * self._stride
        self.spill = SpillFile.reserve(spilled, spill_dir) if spilled else None

    def write(self, slot: int, byte_offset: int, data: memoryview) -> None:
        chunk = memoryview(data).cast("B")
        if not 0 <= byte_offset <= 4 * self._columns - len(chunk):
            raise ValueError(f"{len(chunk)} bytes at offset {byte_offset} do not fit in a row")
        spill, start = self._locate(slot)
        start += byte_offset
        if spill is None:
            self._memory[start : start + len(chunk)] = chunk
            return
        if byte_offset == 0:
            spill.madvise(mmap.MADV_DONTNEED)  # drop what earlier rounds touched through views
        spill.write_at(start, chunk)

    def decode(self, slot: int, columns: slice, data: memoryview, bits: int) -> bool:
        if self._locate(slot)[0] is not None:
            return super().decode(slot, columns, data, bits)
        return codec(bits).decode(np.frombuffer(data, np.uint8), self.row(slot)[columns])

    def row(self, slot: int) -> Vector:
        spill, start = self._locate(slot)
        source = self._memory if spill is None else spill
        return np.frombuffer(source, np.float32, self._columns, start)

    def close(self) -> None:
        # Views may outlive the store; the memory and the file go with the last of them.
        self._rows = 0
        self._memory = memoryview(b"")
        self.spill = None

    def _locate(self, slot: int) -> tuple[SpillFile | None, int]:
        if not 0 <= slot < self._rows:
            raise IndexError(f"no row {slot} in a store of {self._rows}")
        if slot < self._resident:
            return None, slot * self._stride
        return self.spill, (slot - self._resident) * self._stride
