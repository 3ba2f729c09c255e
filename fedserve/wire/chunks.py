"""Cuts payloads into messages, and finds the payload in a message without copying it.

A chunk is field 1 of its message in both directions. Framing that one field by hand saves the two
copies that the protobuf library would make of every byte.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

CHUNK_BYTES = 512 << 10
MAX_CHUNK_BYTES = 2 << 20
_CHUNK_TAG = b"\x0a"  # field 1, length-delimited


def as_bytes(array: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _prefix(length: int) -> bytes:
    prefix = bytearray(_CHUNK_TAG)
    while length > 0x7F:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    prefix.append(length)
    return bytes(prefix)


def after(parts: Iterable[memoryview], offset: int) -> Iterator[memoryview]:
    """The parts without their first `offset` bytes."""
    for part in parts:
        yield part[offset:]
        offset = max(0, offset - len(part))


def frame(parts: Iterable[memoryview], chunk_bytes: int = CHUNK_BYTES) -> Iterator[bytes]:
    """Serialised messages whose chunks, joined, are the parts, joined."""
    pieces: list[memoryview] = []
    room = chunk_bytes
    for part in parts:
        while len(part) >= room:
            yield b"".join([_prefix(chunk_bytes), *pieces, part[:room]])
            part, pieces, room = part[room:], [], chunk_bytes
        pieces.append(part)
        room -= len(part)
    if room < chunk_bytes:
        yield b"".join([_prefix(chunk_bytes - room), *pieces])


def bare_chunk(message: bytes) -> memoryview | None:
    """The chunk, if the message is nothing else. Other messages need the protobuf parser."""
    for prefix_bytes in range(2, 6):
        if len(message) >= prefix_bytes and message.startswith(
            _prefix(len(message) - prefix_bytes)
        ):
            return memoryview(message)[prefix_bytes:]
    return None


def download_hash(parts: Iterable[memoryview]) -> str:
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()
