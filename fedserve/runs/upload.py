"""Checks one upload, and puts its chunks into a row."""

import asyncio
import math
import time
from collections.abc import Callable

import numpy as np
import xxhash
from numpy.typing import NDArray

from fedserve.blocks import BLOCK, WholeUnits, block_bytes, encoded_bytes, first_bad_scale
from fedserve.engine.setup import Setup
from fedserve.errors import UpdateRefused
from fedserve.rounds.assignments import Lease, Update
from fedserve.rounds.machine import RoundMachine
from fedserve.runs.committer import Committer
from fedserve.runs.errors import Busy, UploadDamaged, UploadReplaced
from fedserve.site_metrics import within_limits
from fedserve.tensors.arrays import BFLOAT16
from fedserve.wire.chunks import as_bytes
from fedserve.wire.federation_pb2 import UploadHeader

_CHECK_INLINE_BYTES = 64 << 20  # reading more would hold up polls
_RIVAL_RETRY_MS = 1000


def _coded_columns(header: UploadHeader, setup: Setup) -> int:
    return setup.layout.parameter_count if header.quantised else 0


def _section_bytes(header: UploadHeader, setup: Setup) -> tuple[int, int, int]:
    """Of the blocks, of the other floats and of the integers."""
    layout, config, coded = setup.layout, setup.config, _coded_columns(header, setup)
    plain = (layout.float_count - coded) * np.dtype(config.update_dtype).itemsize
    return encoded_bytes(coded, config.code_bits), plain, 8 * layout.integer_count


def check_header(header: UploadHeader, setup: Setup, max_examples: int) -> None:
    if header.layout_hash != setup.layout.hash:
        raise UpdateRefused("the update is for another layout than the run's")
    if header.quantised and not setup.config.code_bits:
        raise UpdateRefused(f"the update is quantised, but transfer is {setup.config.transfer}")
    if header.payload_bytes != (expected := sum(_section_bytes(header, setup))):
        raise UpdateRefused(f"the update has {header.payload_bytes} bytes instead of {expected}")
    if not 1 <= header.num_examples <= max_examples:
        raise UpdateRefused(
            f"num_examples is {header.num_examples}, but must be from 1 to {max_examples}",
            "examples",
        )


def begin_upload(
    machine: RoundMachine, committer: Committer, client: str, header: UploadHeader
) -> tuple[Lease, "Upload"]:
    """A sender takes over from itself. Another waits, or the two would cut each other for ever."""
    held = machine.work_for(client)
    earlier: Upload | None = held.lease.upload if held and held.lease else None
    if held and held.is_uploading and earlier and _sender(earlier.header) != _sender(header):
        earlier.has_rival = True
        raise Busy(f"another process is uploading as {client}", _RIVAL_RETRY_MS)
    lease = machine.begin_upload(client)
    if not (earlier and header.resume and earlier.can_resume(header)):
        lease.upload = Upload(committer, lease.slot, header)
    lease.upload.header = header
    return lease, lease.upload


def _sender(header: UploadHeader) -> int:
    return header.sender or header.checksum


class Upload:
    """The lease is checked on the thread that closes rounds, so no row in use is ever written."""

    def __init__(self, committer: Committer, slot: int, header: UploadHeader) -> None:
        self._setup, self._rows, self._slot = committer.setup, committer.rows, slot
        self.header, self.received, self.has_rival = header, 0, False
        self._seconds = 0.0
        self._coded, self._sizes = (
            _coded_columns(header, self._setup),
            _section_bytes(header, self._setup),
        )
        self._blocks = WholeUnits(block_bytes(self._setup.config.code_bits))
        self._halves = WholeUnits(2)
        self._digest = xxhash.xxh3_64()
        self._bad_block: int | None = None
        self._integer_bytes = bytearray()

    def can_resume(self, header: UploadHeader) -> bool:
        own = self.header
        is_damaged = self.received == own.payload_bytes and self._digest.intdigest() != own.checksum
        return (own.checksum, own.quantised) == (header.checksum, header.quantised) and (
            not is_damaged
        )

    def take_seconds(self) -> float:
        """Of work since the last call."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def add(self, lease: Lease, chunk: memoryview) -> None:
        _check_lease(lease)
        started = time.perf_counter()
        if self.received + len(chunk) > self.header.payload_bytes:
            raise UpdateRefused(f"the update is longer than {self.header.payload_bytes} bytes")
        self._digest.update(chunk)
        offset = self.received
        takers: tuple[Callable[[int, memoryview], None], ...]
        takers = self._take_blocks, self._take_floats, self._take_integers
        for size, take in zip(self._sizes, takers, strict=True):
            if piece := chunk[max(0, -offset) : max(0, size - offset)]:
                take(max(0, offset), piece)
            offset -= size
        self.received += len(chunk)
        self._seconds += time.perf_counter() - started

    def _take_blocks(self, _: int, data: memoryview) -> None:
        bits = self._setup.config.code_bits
        for first, run in self._blocks.of(data):
            if self._bad_block is None and (bad := first_bad_scale(run, bits)) is not None:
                self._bad_block = (
                    first + bad
                )  # refused only once the checksum has shown it is meant
            stop = min(self._coded, (first + len(run) // block_bytes(bits)) * BLOCK)
            self._rows.write_blocks(self._slot, slice(first * BLOCK, stop), run, bits)

    def _take_floats(self, offset: int, data: memoryview) -> None:
        if self._setup.config.update_dtype == "float32":
            self._rows.write(self._slot, 4 * self._coded + offset, data)
            return
        for first, run in self._halves.of(data):
            widened = np.frombuffer(run, BFLOAT16).astype(np.float32)
            self._rows.write(self._slot, 4 * first, as_bytes(widened))

    def _take_integers(self, _: int, data: memoryview) -> None:
        self._integer_bytes += data

    async def checked(self, lease: Lease, enrolled_examples: int | None) -> Update:
        """The end of a stream is no proof that all of it arrived."""
        _check_lease(lease)
        started, header = time.perf_counter(), self.header
        if self.received != header.payload_bytes:
            raise UploadDamaged(
                f"the upload ended after {self.received} of {header.payload_bytes} bytes"
            )
        if self._digest.intdigest() != header.checksum:
            raise UploadDamaged("the upload does not match its checksum")
        if self._sizes[1] <= _CHECK_INLINE_BYTES:
            integers = self._checked_integers()
        else:
            try:
                integers = await asyncio.to_thread(self._checked_integers)
            finally:
                _check_lease(lease)  # else the verdict may be on someone else's values
        self._seconds += time.perf_counter() - started
        step_sum = header.step_sum if 0 < header.step_sum < math.inf else 0.0
        reported = within_limits(header.metrics), step_sum
        return Update(header.num_examples, header.checksum, integers, enrolled_examples, *reported)

    def _checked_integers(self) -> NDArray[np.int64]:
        """Checks every value of the update, and returns the part that has no row."""
        layout, column = self._setup.layout, None
        if self._bad_block is not None:
            name = layout.name_at(self._bad_block * BLOCK)
            raise UpdateRefused(
                f"{name!r} has a scale that is negative, NaN or too large", "values"
            )
        if self._sizes[1]:  # a block with a good scale is finite
            column = self._setup.backend.first_non_finite(self._rows.row(self._slot)[self._coded :])
        integers = np.frombuffer(self._integer_bytes, np.int64)
        layout.check_values(None if column is None else self._coded + column, integers)
        return integers


def _check_lease(lease: Lease) -> None:
    if lease.valid:
        return
    if lease.assignment.lease:
        raise UploadReplaced("a newer upload took this one's place")
    raise UpdateRefused(f"round {lease.assignment.round} closed during the upload", "late")
