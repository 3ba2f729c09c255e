"""Gaussian noise from a cryptographic generator: AES-256 in counter mode, keyed anew each time."""

import hashlib
import math
import secrets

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
    grid = 2.0 ** (math.floor(math.log2(deviation)) - _GRID_BITS)
    stream, zeros = (
        Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor(),
        bytes(12 * _PAIRS),
    )
    for first in range(0, len(values), 2 * _PAIRS):
        part = values[first : first + 2 * _PAIRS]
        total = _normal(stream.update(zeros[: 12 * -(-len(part) // 2)]))[: len(part)]
        total *= np.float32(deviation / grid)
        total += part * np.float32(1 / grid)
        np.multiply(np.rint(total, out=total), np.float32(grid), out=part)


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
