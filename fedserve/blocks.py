"""Quantised vectors. Each block is a bfloat16 scale, then 64 signed codes of 8 or 4 bits.

A value is its code times the scale. That product is exact in float32, so every implementation
decodes to the same bits. At 4 bits, byte i holds code i in its low half and code 32 + i above it.
The last block is filled up with zeros.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

BLOCK = 64

_HALF = BLOCK // 2
_SMALLEST_SCALE, _LARGEST_SCALE = 0x0080, 0x7BFF  # any code times any of these is a normal number


def block_bytes(bits: int) -> int:
    return 2 + BLOCK * bits // 8


def encoded_bytes(count: int, bits: int) -> int:
    return -(-count // BLOCK) * block_bytes(bits)


def relative_noise(bits: int) -> float:
    """Of `encode`: a block's largest value is about 2.5 deviations, and noise is 0.4 steps."""
    return 1 / (2 ** (bits - 1) - 1)


def padded(values: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.pad(values, (0, -len(values) % BLOCK)) if len(values) % BLOCK else values


def _fields(data: Any, bits: int) -> tuple[NDArray[np.uint16], NDArray[np.int8]]:
    blocks = np.frombuffer(data, [("scale", "<u2"), ("codes", "i1", BLOCK * bits // 8)])
    return blocks["scale"], blocks["codes"]


def _widened(scales: NDArray[Any]) -> NDArray[np.float32]:
    return (scales.astype(np.uint32) << 16).view(np.float32)[:, None]


def dither(seed: int, count: int) -> NDArray[np.float32]:
    """Uniform in [0, 1), and so coarse that adding one to a code is exact."""
    draws = np.random.PCG64(seed).random_raw(-(-count // BLOCK) * BLOCK // 4).view(np.uint16)
    return draws.astype(np.float32) * np.float32(2**-16)


def encode(values: NDArray[np.float32], bits: int, noise: NDArray[np.float32], out: Any) -> None:
    """Rounds up where the fraction and `noise` reach 1, so that the result is unbiased."""
    rows, most = padded(values).reshape(-1, BLOCK), 2 ** (bits - 1) - 1
    scales, codes = _fields(out, bits)
    magnitudes = rows.view(np.uint32).reshape(-1) & np.uint32(0x7FFFFFFF)  # NaN is the largest
    largest = np.maximum.reduceat(magnitudes, np.arange(0, rows.size, BLOCK)).view(np.float32)
    with np.errstate(invalid="ignore", under="ignore"):
        wanted = (largest / np.float32(most)).view(np.uint32)
        scales[:] = np.maximum((wanted + 0xFFFF) >> 16, _SMALLEST_SCALE)
        levels = np.multiply(
            rows, 1 / _widened(scales), out=magnitudes.view(np.float32).reshape(rows.shape)
        )
        levels += noise[: rows.size].reshape(rows.shape)
        whole = np.clip(np.floor(levels, out=levels), -most, most, out=levels).astype(np.int8)
    codes[:] = whole if bits == 8 else whole[:, :_HALF] & 15 | whole[:, _HALF:] * 16


def decode(data: Any, bits: int) -> NDArray[np.float32]:
    scales, codes = _fields(data, bits)
    if bits == 4:
        codes = np.concatenate([(codes * 16) >> 4, codes >> 4], axis=1)
    values = codes.astype(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        values *= _widened(scales)
    return values.reshape(-1)


def first_bad_scale(data: Any, bits: int) -> int | None:
    """The block whose scale is negative, not finite, or so large that a value could overflow."""
    bad = _fields(data, bits)[0] > _LARGEST_SCALE
    return int(bad.argmax()) if bad.any() else None


class WholeUnits:
    """Joins what a chunk's end has cut in two."""

    def __init__(self, unit_bytes: int) -> None:
        self._unit, self._rest = unit_bytes, b""
        self.count = 0

    def of(self, chunk: memoryview) -> Iterator[tuple[int, memoryview]]:
        """Runs of whole units, each after the number of units before it."""
        runs = []
        if self._rest:
            missing = self._unit - len(self._rest)
            self._rest, chunk = self._rest + chunk[:missing], chunk[missing:]
            if len(self._rest) < self._unit:
                return
            runs.append(memoryview(self._rest))
        whole = len(chunk) - len(chunk) % self._unit
        self._rest = bytes(chunk[whole:])
        for run in filter(None, [*runs, chunk[:whole]]):
            yield self.count, run
            self.count += len(run) // self._unit
