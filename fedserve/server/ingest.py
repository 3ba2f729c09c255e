"""Checks one upload, and copies its chunks into a row."""

import numpy as np
import xxhash
from numpy.typing import NDArray

from fedserve.errors import UpdateRefused
from fedserve.server.aggregator import Aggregator
from fedserve.server.plan import Plan
from fedserve.tensors.access import BFLOAT16
from fedserve.wire.chunks import as_bytes
from fedserve.wire.federation_pb2 import UploadHeader


def _float_bytes(plan: Plan) -> int:
    return plan.layout.float_count * np.dtype(plan.config.transfer).itemsize


def check_header(header: UploadHeader, plan: Plan, max_examples: int) -> None:
    if header.layout_hash != plan.layout.hash:
        raise UpdateRefused("the update is for another layout than the run's")
    expected = _float_bytes(plan) + 8 * plan.layout.integer_count
    if header.payload_bytes != expected:
        raise UpdateRefused(f"the update has {header.payload_bytes} bytes instead of {expected}")
    if not 1 <= header.num_examples <= max_examples:
        raise UpdateRefused(
            f"num_examples is {header.num_examples}, but must be from 1 to {max_examples}",
            "examples",
        )


class Ingest:
    def __init__(self, aggregator: Aggregator, slot: int, header: UploadHeader) -> None:
        self._plan, self._rows, self._slot = aggregator.plan, aggregator.rows, slot
        self._header = header
        self._float_bytes = _float_bytes(self._plan)
        self._digest = xxhash.xxh3_64()
        self._odd_byte = b""
        self._integer_bytes = bytearray()
        self.received = 0

    def add(self, chunk: memoryview) -> None:
        if self.received + len(chunk) > self._header.payload_bytes:
            raise UpdateRefused(f"the update is longer than {self._header.payload_bytes} bytes")
        self._digest.update(chunk)
        floats = chunk[: max(0, self._float_bytes - self.received)]
        if floats and self._plan.config.transfer == "float32":
            self._rows.write(self._slot, self.received, floats)
        elif floats:
            self._widen(floats)
        self._integer_bytes += chunk[len(floats) :]
        self.received += len(chunk)

    def _widen(self, floats: memoryview) -> None:
        data = memoryview(self._odd_byte + floats) if self._odd_byte else floats
        whole = len(data) // 2
        widened = np.frombuffer(data, BFLOAT16, whole).astype(np.float32)
        self._rows.write(self._slot, self.received // 2 * 4, as_bytes(widened))
        self._odd_byte = bytes(data[2 * whole :])

    def damage(self) -> str | None:
        """The end of a stream is no proof that all of it arrived."""
        if self.received != self._header.payload_bytes:
            return f"the upload ended after {self.received} of {self._header.payload_bytes} bytes"
        if self._digest.intdigest() != self._header.checksum:
            return "the upload does not match its checksum"
        return None

    def checked_integers(self) -> NDArray[np.int64]:
        """Checks every value of the update, and returns the part that has no row."""
        column = self._plan.backend.first_non_finite(self._rows.row(self._slot))
        integers = np.frombuffer(self._integer_bytes, np.int64)
        self._plan.layout.check_values(column, integers)
        return integers
