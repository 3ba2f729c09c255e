"""One GPU, as CuPy drives it: makes it current, launches kernels and reports its failures."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from fedserve.errors import device_errors
from fedserve.kernels.base import Vector
from fedserve.kernels.cuda.catalogue import OPTIONS, THREADS, Kernel

TARGET_BLOCKS = 1056
"""Blocks that a reduction aims for: whole waves on an H100's 132 multiprocessors. It is the same
on every card, because it sets the order of the additions."""


class Card:
    """Work goes to CuPy's current stream. Unless a caller sets another, that is the default
    stream, which all threads and PyTorch share, so work from different threads stays in order."""

    def __init__(self, cupy: Any, index: int) -> None:
        self.cupy = cupy
        self.index = index
        self._functions: dict[Kernel, Any] = {}

    @contextmanager
    def active(self) -> Iterator[Any]:
        """Yields CuPy, and turns its failures into `DeviceError`.

        The card stays current on this thread afterwards, for the element-wise work that follows.
        """
        with device_errors(f"cuda:{self.index}"):
            self.cupy.cuda.runtime.setDevice(self.index)
            yield self.cupy

    @cached_property
    def description(self) -> str:
        with self.active() as cupy:
            card = cupy.cuda.runtime.getDeviceProperties(self.index)
        return (
            f"{card['name'].decode()}, sm_{card['major']}{card['minor']}, "
            f"{card['totalGlobalMem'] / 2**30:.0f} GiB"
        )

    def function(self, kernel: Kernel) -> Any:
        """Compiles on first use. CuPy keeps the machine code on disk for later processes."""
        if kernel not in self._functions:
            module = self.cupy.RawModule(
                code=kernel.code, options=OPTIONS, name_expressions=(kernel.name,)
            )
            self._functions[kernel] = module.get_function(kernel.name)
        return self._functions[kernel]

    def launch(
        self, kernel: Kernel, grid: tuple[int, ...], *arguments: Any, threads: int = THREADS
    ) -> None:
        """A Python int is passed as `Index` (64 bits), `np.int32` as `int`, and None as null."""
        typed = (
            np.int64(each or 0) if isinstance(each, int | None) else each for each in arguments
        )
        self.function(kernel)(grid, (threads,), tuple(typed))


def ceil_div(total: int, size: int) -> int:
    return -(-total // size)


def split_columns(d: int, blocks_per_part: float, step: int) -> tuple[int, int]:
    """(span, parts): parts of `span` columns, a multiple of `step`, enough to fill a card."""
    wanted = max(1, int(TARGET_BLOCKS / blocks_per_part))
    span = ceil_div(ceil_div(d, wanted), step) * step
    return span, ceil_div(d, span)


def alignment_flag(addresses: Sequence[int], width: int = 4) -> np.int32:
    """1 if `width` floats can be loaded at once from each address."""
    return np.int32(not any(address % (4 * width) for address in addresses))


def checked_address(vector: Vector, d: int, card: Card) -> int:
    """Kernels take bare addresses, so this is all that stands between them and a wrong array."""
    if not (
        isinstance(vector, card.cupy.ndarray)
        and vector.shape == (d,)
        and vector.dtype == np.float32
        and vector.flags.c_contiguous
        and vector.device.id == card.index
    ):
        raise ValueError(f"expected {d} contiguous float32 values on cuda:{card.index}")
    return int(vector.data.ptr)
