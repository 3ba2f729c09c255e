"""Checks one upload, and copies its chunks into a row."""

import asyncio
import math
import time

import numpy as np
import xxhash
from numpy.typing import NDArray

from fedserve.engine.setup import Setup
from fedserve.errors import UpdateRefused
from fedserve.rounds.assignments import Lease, Update
from fedserve.runs.committer import Committer
from fedserve.runs.errors import UploadDamaged, UploadReplaced
from fedserve.site_metrics import within_limits
from fedserve.tensors.arrays import BFLOAT16
from fedserve.wire.chunks import as_bytes
from fedserve.wire.federation_pb2 import UploadHeader

_CHECK_INLINE_BYTES = 64 << 20  # reading more would hold up polls


def _float_bytes(setup: Setup) -> int:
    return setup.layout.float_count * np.dtype(setup.config.transfer).itemsize


def check_header(header: UploadHeader, setup: Setup, max_examples: int) -> None:
    if header.layout_hash != setup.layout.hash:
        raise UpdateRefused("the update is for another layout than the run's")
    expected = _float_bytes(setup) + 8 * setup.layout.integer_count
    if header.payload_bytes != expected:
        raise UpdateRefused(f"the update has {header.payload_bytes} bytes instead of {expected}")
    if not 1 <= header.num_examples <= max_examples:
        raise UpdateRefused(
            f"num_examples is {header.num_examples}, but must be from 1 to {max_examples}",
            "examples",
        )


class Upload:
    """The lease is checked on the thread that closes rounds, so no row in use is ever written."""

    def __init__(self, committer: Committer, lease: Lease, header: UploadHeader) -> None:
        self._setup, self._rows, self._slot = committer.setup, committer.rows, lease.slot
        self._lease, self._header = lease, header
        self.seconds = 0.0
        self._float_bytes = _float_bytes(self._setup)
        self._digest = xxhash.xxh3_64()
        self._odd_byte = b""
        self._integer_bytes = bytearray()
        self._received = 0

    def add(self, chunk: memoryview) -> None:
        self._check_lease()
        started = time.perf_counter()
        if self._received + len(chunk) > self._header.payload_bytes:
            raise UpdateRefused(f"the update is longer than {self._header.payload_bytes} bytes")
        self._digest.update(chunk)
        floats = chunk[: max(0, self._float_bytes - self._received)]
        if floats and self._setup.config.transfer == "float32":
            self._rows.write(self._slot, self._received, floats)
        elif floats:
            self._widen(floats)
        self._integer_bytes += chunk[len(floats) :]
        self._received += len(chunk)
        self.seconds += time.perf_counter() - started

    def _widen(self, floats: memoryview) -> None:
        data = memoryview(self._odd_byte + floats) if self._odd_byte else floats
        whole = len(data) // 2
        widened = np.frombuffer(data, BFLOAT16, whole).astype(np.float32)
        self._rows.write(self._slot, self._received // 2 * 4, as_bytes(widened))
        self._odd_byte = bytes(data[2 * whole :])

    async def checked(self, enrolled_examples: int | None) -> Update:
        """The end of a stream is no proof that all of it arrived."""
        self._check_lease()
        started, header = time.perf_counter(), self._header
        if self._received != header.payload_bytes:
            raise UploadDamaged(
                f"the upload ended after {self._received} of {header.payload_bytes} bytes"
            )
        if self._digest.intdigest() != header.checksum:
            raise UploadDamaged("the upload does not match its checksum")
        if self._received <= _CHECK_INLINE_BYTES:
            integers = self._checked_integers()
        else:
            try:
                integers = await asyncio.to_thread(self._checked_integers)
            finally:
                self._check_lease()  # else the verdict may be on someone else's values
        self.seconds += time.perf_counter() - started
        step_sum = header.step_sum if 0 < header.step_sum < math.inf else 0.0
        reported = within_limits(header.metrics), step_sum
        return Update(header.num_examples, header.checksum, integers, enrolled_examples, *reported)

    def _check_lease(self) -> None:
        if self._lease.valid:
            return
        if self._lease.assignment.lease:
            raise UploadReplaced("a newer upload took this one's place")
        number = self._lease.assignment.round
        raise UpdateRefused(f"round {number} closed during the upload", "late")

    def _checked_integers(self) -> NDArray[np.int64]:
        """Checks every value of the update, and returns the part that has no row."""
        column = self._setup.backend.first_non_finite(self._rows.row(self._slot))
        integers = np.frombuffer(self._integer_bytes, np.int64)
        self._setup.layout.check_values(column, integers)
        return integers
