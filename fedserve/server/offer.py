"""A payload that clients can download."""

from collections.abc import Iterable, Sequence

import xxhash

from fedserve.tensors.layout import TensorSpec
from fedserve.tensors.state import Arrays
from fedserve.wire.chunks import as_bytes, frame


class Offer:
    def __init__(self, specs: Sequence[TensorSpec], tensors: Arrays) -> None:
        self._parts = [as_bytes(tensors[spec.name]) for spec in specs]
        self._framed: list[bytes] = []
        self.nbytes = sum(map(len, self._parts))
        digest = xxhash.xxh3_128()
        for part in self._parts:
            digest.update(part)
        self.hash = digest.hexdigest()

    def frame_once(self) -> None:
        """Serialises the payload now, for all clients, instead of during each download."""
        self._framed, self._parts = list(frame(self._parts)), []

    def messages(self) -> Iterable[bytes]:
        return self._framed or frame(self._parts)
