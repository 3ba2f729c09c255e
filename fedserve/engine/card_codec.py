"""The SIMD codec's `quantise` in array operations, for a card. `blocks.py` defines the format.

The bits are the same, except that CuPy takes values below 2⁻¹²⁶ for zero.
"""

from types import ModuleType
from typing import Any

import numpy as np

from fedserve.blocks import BLOCK, block_bytes
from fedserve.kernels.base import Vector

_SMALLEST_SCALE, _NAN_SCALE = 0x0080, 0x7FFF
_NO_FRACTION = 1.5 * 2**23


def quantise_on_card(
    xp: ModuleType, bits: int, step: Vector, count: int, remainder: Any
) -> tuple[Vector, Any, Any]:
    """The step with its first `count` values rounded, their codes, and the next 8-bit remainder."""
    blocks = remainder.reshape(-1, block_bytes(8))
    wanted = blocks[:, 2:].view(np.int8).astype(np.float32, order="C")
    wanted *= _widened(blocks[:, :2].copy().view(np.uint16))
    flat = wanted.reshape(-1)[:count]
    flat += step[:count]
    taken, codes = _nearest(xp, wanted, bits)
    wanted -= taken
    left = _nearest(xp, wanted, 8)[1]
    return xp.concatenate([taken.reshape(-1)[:count], step[count:]]), codes, left


def _nearest(xp: ModuleType, blocks: Any, bits: int) -> tuple[Any, Any]:
    """The values of the nearest codes, and their bytes. A value that is not finite stays so."""
    largest = xp.abs(blocks).max(axis=1, keepdims=True)
    exact = (largest / np.float32(2 ** (bits - 1) - 1)).view(np.uint32)
    scale_bits = xp.clip((exact + 0xFFFF) >> 16, _SMALLEST_SCALE, _NAN_SCALE).astype(np.uint16)
    scales = _widened(scale_bits)
    levels = blocks * (1 / scales)
    levels += np.float32(_NO_FRACTION)  # unlike `rint`, this leaves no −0, which has no code
    levels -= np.float32(_NO_FRACTION)
    codes = levels.astype(np.int8)
    if bits == 4:
        codes = codes[:, : BLOCK // 2] & 15 | codes[:, BLOCK // 2 :] * 16
    levels *= scales
    fields = [scale_bits.view(np.uint8), codes.view(np.uint8)]
    return levels, xp.concatenate(fields, axis=1).reshape(-1)


def _widened(scale_bits: Any) -> Any:
    return (scale_bits.astype(np.uint32) << 16).view(np.float32)
