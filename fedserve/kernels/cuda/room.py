"""What fits on a card, whose memory CuPy's pool and PyTorch's share."""

from __future__ import annotations

import sys
from typing import Any

from fedserve.errors import DeviceError
from fedserve.kernels.cuda.card import Card

TILE_BYTES = 256 << 20
"""The same on every card and under every budget, because it sets the order of the additions."""

_WORKING_VECTORS = 16
"""Model-sized vectors beside the matrix: the model, candidates, a rule's temporaries."""
_WORKING_BYTES = 256 << 20
"""For partial sums and validation batches."""


def tile_width(rows: int) -> int:
    """A multiple of 64 columns, so that every tile of an aligned row is aligned."""
    return max(1, TILE_BYTES // (4 * rows * 64)) * 64


def has_room(card: Card, rows: int, columns: int) -> bool:
    """Whether the whole matrix fits beside a round's working room."""
    wanted = 4 * rows * columns + _working_bytes(rows, columns)
    return _free_bytes(card, wanted) >= wanted


def require_working_room(card: Card, rows: int, columns: int) -> None:
    wanted = _working_bytes(rows, columns)
    if (free := _free_bytes(card, wanted)) < wanted:
        raise DeviceError(
            f"a model of {columns:,} values needs {_size(wanted)} of working room, but "
            f'cuda:{card.index} has {_size(free)} free; free some, or set device = "cpu"'
        )


def make_way_for_torch(card: Card, columns: int) -> None:
    """On a card that is nearly full, hands back the idle memory in CuPy's pool."""
    with card.active() as cupy:
        if cupy.cuda.runtime.memGetInfo()[0] < _working_bytes(0, columns):
            cupy.get_default_memory_pool().free_all_blocks()


def let_cupy_reclaim_from_torch(cupy: Any) -> None:
    """For the whole process, unless it has chosen an allocator of its own."""
    pool = cupy.get_default_memory_pool()

    def allocate(size: int) -> Any:
        try:
            return pool.malloc(size)
        except cupy.cuda.memory.OutOfMemoryError:
            _empty_torchs_pool()
            return pool.malloc(size)

    if cupy.cuda.get_allocator() == pool.malloc:
        cupy.cuda.set_allocator(allocate)


def _empty_torchs_pool() -> None:
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def _working_bytes(rows: int, columns: int) -> int:
    tiles = 2 * min(4 * rows * columns, TILE_BYTES)  # one that is read, and one that is made
    return 4 * _WORKING_VECTORS * columns + _WORKING_BYTES + tiles


def _free_bytes(card: Card, wanted: int) -> int:
    """Empties both pools only if it must, since that waits for the card."""
    with card.active() as cupy:
        if (free := cupy.cuda.runtime.memGetInfo()[0]) >= wanted:
            return int(free)
        cupy.get_default_memory_pool().free_all_blocks()
        _empty_torchs_pool()
        return int(cupy.cuda.runtime.memGetInfo()[0])


def _size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB"
