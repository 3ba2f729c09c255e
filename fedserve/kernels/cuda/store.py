"""Rows on the card that uploads stream into, through pinned buffers and a stream of their own."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedserve.blocks import BLOCK, block_bytes, encoded_bytes, first_bad_scale
from fedserve.errors import DeviceError
from fedserve.kernels.base import RowStore, Vector
from fedserve.kernels.cuda.card import Card, ceil_div
from fedserve.kernels.cuda.catalogue import DECODE_BLOCKS, THREADS

STAGING_BUFFERS = 16
STAGING_BYTES = 1 << 20

_ROW_ALIGNMENT = 64
"""Floats. Rows start on 256-byte boundaries, so kernels use their widest loads."""


class _Staging:
    """A pinned buffer, and the event that says when its last copy has left it."""

    def __init__(self, card: Card) -> None:
        self.memory = card.cupy.cuda.alloc_pinned_memory(STAGING_BYTES)
        self.bytes = np.frombuffer(self.memory, dtype=np.uint8, count=STAGING_BYTES)
        self.free = card.cupy.cuda.Event(disable_timing=True)


class CudaRowStore(RowStore):
    def __init__(self, card: Card, rows: int, columns: int) -> None:
        self._card = card
        self._columns = columns
        self._lock = threading.Lock()
        pitch = ceil_div(columns, _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        with card.active() as cupy:
            self._rows = list(cupy.zeros((rows, pitch), dtype=np.float32))
            self._staging = cycle([_Staging(card) for _ in range(STAGING_BUFFERS)])
            self._blocks = cupy.empty(STAGING_BYTES, dtype=np.uint8)
            self._copies = cupy.cuda.Stream(non_blocking=True)
        # Slots that work on the default stream may still be using; at first, the zeroing.
        self._lent = set(range(rows))

    def write(self, slot: int, byte_offset: int, data: memoryview) -> None:
        chunk = np.frombuffer(data, dtype=np.uint8)
        with self._writing(slot, byte_offset, len(chunk)) as row:
            for start in range(0, len(chunk), STAGING_BYTES):
                self._copy(chunk[start : start + STAGING_BYTES], row.data + (byte_offset + start))

    def decode(self, slot: int, columns: slice, data: memoryview, bits: int) -> bool:
        """Blocks cross the bus as they are. All is checked here, so nothing waits for the card."""
        if bits > 8:
            return super().decode(slot, columns, data, bits)
        chunk, count = np.frombuffer(data, dtype=np.uint8), columns.stop - columns.start
        if len(chunk) != encoded_bytes(count, bits):
            raise ValueError("there must be as many values as the bytes hold")
        most = STAGING_BYTES // block_bytes(bits) * BLOCK
        with self._writing(slot, 4 * columns.start, 4 * count) as row:
            for first in range(0, count, most):
                out = row[columns][first : first + most]
                piece = chunk[encoded_bytes(first, bits) :][: encoded_bytes(len(out), bits)]
                self._copy(piece, self._blocks.data)
                with self._copies:
                    grid = (ceil_div(len(out), THREADS),)
                    self._card.launch(
                        DECODE_BLOCKS, grid, self._blocks, np.int32(bits), len(out), out
                    )
        return first_bad_scale(data, bits) is None

    @contextmanager
    def _writing(self, slot: int, byte_offset: int, nbytes: int) -> Iterator[Vector]:
        with self._lock, self._card.active() as cupy:
            if not (0 <= slot < len(self._rows) and 0 <= byte_offset <= 4 * self._columns - nbytes):
                raise ValueError(f"{nbytes} bytes at {byte_offset} do not fit in row {slot}")
            if slot in self._lent:
                self._copies.wait_event(cupy.cuda.Stream.null.record())
                self._lent.clear()
            yield self._rows[slot]

    def _copy(self, piece: NDArray[np.uint8], target: Any) -> None:
        staging = next(self._staging)
        staging.free.synchronize()
        staging.bytes[: len(piece)] = piece
        target.copy_from_host_async(staging.memory.ptr, len(piece), self._copies)
        staging.free.record(self._copies)

    def row(self, slot: int) -> Vector:
        # Waiting on the host, for at most the staging buffers' worth, suits every later stream.
        with self._lock, self._card.active():
            self._copies.synchronize()
            self._lent.add(slot)
            return self._rows[slot][: self._columns]

    def close(self) -> None:
        with self._lock:
            try:
                with self._card.active() as cupy:
                    self._copies.synchronize()
                    self._rows, self._staging = [], cycle([])
                    cupy.get_default_memory_pool().free_all_blocks()
            except DeviceError:
                self._rows = []  # a card that has failed must not stop a server from shutting down
