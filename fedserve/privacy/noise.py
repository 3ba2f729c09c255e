"""Gaussian noise from a cryptographic generator: AES-256 in counter mode, keyed anew each time."""

import hashlib
import math
import secrets
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

_PAIRS = 1 << 14  # at a time, so that all stays in the cache
_GRID_BITS = 12


def new_key(seed: int | None, number: int) -> bytes:
    """With a `seed`, anyone who knows it can take the noise off again."""
    if seed is None:
        return secrets.token_bytes(32)
    return hashlib.sha256(f"fedserve noise {seed} {number}".encode()).digest()


def add_noise(values: NDArray[np.float32], deviation: float, key: bytes) -> None:
    """The result lies on a coarse grid, as a float's last bits could tell noise from signal."""
    grid = _grid(deviation)
    for span, noise in _draws(len(values), deviation / grid, key):
        _add_on_grid(np, values[span], noise, grid)


def add_noise_on_card(xp: ModuleType, values: Any, deviation: float, key: bytes) -> None:
    """The same noise. It is drawn on the host, and crosses the bus in one piece."""
    grid, whole = _grid(deviation), np.empty(len(values), np.float32)
    for span, noise in _draws(len(values), deviation / grid, key):
        whole[span] = noise
    _add_on_grid(xp, values, xp.asarray(whole), grid)


def _grid(deviation: float) -> float:
    return 2.0 ** (math.floor(math.log2(deviation)) - _GRID_BITS)


def _add_on_grid(xp: ModuleType, values: Any, noise: Any, grid: float) -> None:
    """`noise` is in steps of the grid, and is overwritten."""
    noise += values * np.float32(1 / grid)
    xp.multiply(xp.rint(noise, out=noise), np.float32(grid), out=values)


def _draws(count: int, deviation: float, key: bytes) -> Iterator[tuple[slice, NDArray[np.float32]]]:
    stream, zeros = (
        Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor(),
        bytes(12 * _PAIRS),
    )
    for first in range(0, count, 2 * _PAIRS):
        size = min(2 * _PAIRS, count - first)
        noise = _normal(stream.update(zeros[: 12 * -(-size // 2)]))[:size]
        noise *= np.float32(deviation)
        yield slice(first, first + size), noise


def _normal(random: bytes) -> NDArray[np.float32]:
    """Box and Muller's pairs. The radius takes 63 bits, so that the tails reach past 9."""
    pairs = len(random) // 12
    radius = np.frombuffer(random, np.int64, pairs).astype(np.float32)
    np.abs(radius, out=radius)
    radius += 0.5
    radius *= np.float32(2.0**-63)
    np.sqrt(np.log(radius, out=radius) * np.float32(-2), out=radius)
    angle = np.frombuffer(random, np.int32, pairs, 8 * pairs).astype(np.float32)
    angle *= np.float32(math.pi * 2.0**-31)
    normal = np.empty((2, pairs), np.float32)
    np.cos(angle, out=normal[0])
    np.sin(angle, out=normal[1])
    normal *= radius
    return normal.reshape(-1)
