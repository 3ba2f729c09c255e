"""Tensors that clients can download."""

from collections.abc import Iterator, Sequence

import xxhash

from fedserve.tensors.layout import TensorSpec
from fedserve.tensors.state import Arrays
from fedserve.wire.chunks import as_bytes, frame


class Downloadable:
    """Views of the tensors, hashed once for all clients.

    Each download frames its own chunks. That costs no more than keeping a framed copy of the
    model, because gRPC then copies each chunk from the cache instead of from memory.
    """

    def __init__(self, specs: Sequence[TensorSpec], tensors: Arrays) -> None:
        self._parts = [as_bytes(tensors[spec.name]) for spec in specs]
        self.nbytes = sum(map(len, self._parts))
        digest = xxhash.xxh3_128()
        for part in self._parts:
            digest.update(part)
        self.hash = digest.hexdigest()

    def messages(self) -> Iterator[bytes]:
        return frame(self._parts)
