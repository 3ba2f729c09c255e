"""Checks one upload, and puts its chunks into a row."""

import math
import time

import numpy as np
import xxhash

from fedserve.blocks import BLOCK, WholeUnits, block_bytes, first_bad_scale
from fedserve.engine.setup import Setup
from fedserve.errors import UpdateRefused
from fedserve.kernels.base import RowStore
from fedserve.rounds.assignments import Lease, Update
from fedserve.rounds.machine import RoundMachine
from fedserve.runs.committer import Committer
from fedserve.runs.errors import Busy, UploadDamaged, UploadReplaced
from fedserve.site_metrics import within_limits
from fedserve.tensors.arrays import BFLOAT16
from fedserve.wire.federation_pb2 import UploadHeader

_RIVAL_RETRY_MS = 1000


class _Section:
    """Columns that travel alike: as blocks if `bits` is 8 or 4, and else as floats."""

    def __init__(self, start: int, stop: int, bits: int) -> None:
        self._start, self._stop, self._bits = start, stop, bits
        self._unit_columns, self._unit_bytes = (
            (BLOCK, block_bytes(bits)) if bits <= 8 else (1, bits // 8)
        )
        self._units = WholeUnits(self._unit_bytes)
        self.nbytes = -(-(stop - start) // self._unit_columns) * self._unit_bytes
        self.fault: tuple[int, str] | None = None
        """The first bad column, and what is wrong there."""

    def add(self, rows: RowStore, slot: int, data: memoryview) -> None:
        for before, run in self._units.of(data):
            start = self._start + before * self._unit_columns
            stop = min(self._stop, start + len(run) // self._unit_bytes * self._unit_columns)
            if not (rows.decode(slot, slice(start, stop), run, self._bits) or self.fault):
                self.fault = self._fault_in(start, run)

    def _fault_in(self, start: int, run: memoryview) -> tuple[int, str]:
        if self._bits <= 8:
            column = start + BLOCK * (first_bad_scale(run, self._bits) or 0)
            return column, "has a scale that is negative, NaN or too large"
        values = np.frombuffer(run, np.float32 if self._bits == 32 else BFLOAT16)
        return start + int(np.isfinite(values).argmin()), "holds NaN or infinity"


def _sections(header: UploadHeader, setup: Setup) -> list[_Section]:
    layout, config = setup.layout, setup.config
    coded = layout.parameter_count if header.quantised else 0
    plain = _Section(coded, layout.float_count, 8 * np.dtype(config.update_dtype).itemsize)
    return [_Section(0, coded, config.code_bits), plain] if coded else [plain]


def check_header(header: UploadHeader, setup: Setup, max_examples: int) -> None:
    if header.layout_hash != setup.layout.hash:
        raise UpdateRefused("the update is for another layout than the run's")
    if header.quantised and not setup.config.code_bits:
        raise UpdateRefused(f"the update is quantised, but transfer is {setup.config.transfer}")
    expected = (
        sum(each.nbytes for each in _sections(header, setup)) + 8 * setup.layout.integer_count
    )
    if header.payload_bytes != expected:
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
        self._sections = _sections(header, self._setup)
        self._digest = xxhash.xxh3_64()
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
        for section in self._sections:
            if piece := chunk[max(0, -offset) : max(0, section.nbytes - offset)]:
                section.add(self._rows, self._slot, piece)
            offset -= section.nbytes
        self._integer_bytes += chunk[max(0, -offset) :]
        self.received += len(chunk)
        self._seconds += time.perf_counter() - started

    def checked(self, lease: Lease, enrolled_examples: int | None) -> Update:
        """The end of a stream is no proof that all of it arrived."""
        _check_lease(lease)
        header, layout = self.header, self._setup.layout
        if self.received != header.payload_bytes:
            raise UploadDamaged(
                f"the upload ended after {self.received} of {header.payload_bytes} bytes"
            )
        if self._digest.intdigest() != header.checksum:
            raise UploadDamaged("the upload does not match its checksum")
        for column, fault in filter(None, (section.fault for section in self._sections)):
            raise UpdateRefused(f"{layout.name_at(column)!r} {fault}", "values")
        integers = np.frombuffer(self._integer_bytes, np.int64)
        layout.check_values(None, integers)
        step_sum = header.step_sum if 0 < header.step_sum < math.inf else 0.0
        reported = within_limits(header.metrics), step_sum
        return Update(header.num_examples, header.checksum, integers, enrolled_examples, *reported)


def _check_lease(lease: Lease) -> None:
    if lease.valid:
        return
    if lease.assignment.lease:
        raise UploadReplaced("a newer upload took this one's place")
    raise UpdateRefused(f"round {lease.assignment.round} closed during the upload", "late")
