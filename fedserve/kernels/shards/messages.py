"""What rank 0 and another rank say to each other. Each message is a header and its arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedserve.errors import DeviceError, NonFiniteRow
from fedserve.kernels.columnwise import NOTHING, Answer, Job, Kind
from fedserve.kernels.shards.link import FOR_EVER, Lane, Link
from fedserve.names import error_line

BATCH_BYTES, _BATCH_NOTICES = 4 << 20, 64


class Verb(IntEnum):
    WRITE = auto()
    FREE = auto()
    ECHO = auto()
    """Answered once all before it is done."""
    STOP = auto()


class Notice(NamedTuple):
    verb: int
    block: int = 0
    slot: int = 0
    byte_offset: int = 0
    nbytes: int = 0


class Batch:
    """On the uploads' lane: notices and their bytes. A message costs more than a chunk's copy."""

    def __init__(self) -> None:
        self._notices = np.zeros((_BATCH_NOTICES, len(Notice._fields)), np.int64)
        self._data = np.empty(BATCH_BYTES, np.uint8)
        self._count = self._nbytes = 0

    def has_room_for(self, notice: Notice) -> bool:
        return self._count < _BATCH_NOTICES and self._nbytes + notice.nbytes <= BATCH_BYTES

    def add(self, notice: Notice) -> NDArray[np.uint8]:
        """Returns the room for its bytes."""
        start, self._notices[self._count] = self._nbytes, notice
        self._count, self._nbytes = self._count + 1, start + notice.nbytes
        return self._data[start : self._nbytes]

    def start_sending(self, link: Link, peer: int) -> Callable[[], Batch]:
        """The function waits until it has gone, and gives it back empty."""
        self._notices[self._count :] = 0
        arrays = self._notices, self._data[: self._nbytes]
        waits = [link.start_sending(each, peer, Lane.UPLOADS) for each in arrays if each.size]

        def emptied() -> Batch:
            for wait in waits:
                wait()
            self._count = self._nbytes = 0
            return self

        return emptied

    def receive(self, link: Link) -> Iterator[tuple[Notice, memoryview]]:
        link.fill(self._notices, 0, Lane.UPLOADS)
        notices = [Notice(*fields) for fields in self._notices.tolist() if fields[0]]
        link.fill(data := self._data[: sum(each.nbytes for each in notices)], 0, Lane.UPLOADS)
        for notice in notices:
            yield notice, data[: notice.nbytes].data
            data = data[notice.nbytes :]


class Aim(IntEnum):
    OPEN = auto()
    """A store, with the job's `ranks` as its rows and its memory budget."""
    ANSWER = auto()
    KEEP = auto()
    """The job's vectors, as a new block."""
    SCALE = auto()
    """The rows, in place, by the job's `weights`."""


class Request(NamedTuple):
    """On the rules' lane. A block is some rows, and columns count from the start of the model."""

    aim: int
    on_cpu: bool
    by_card: bool
    new_block: int = 0
    start: int = 0
    stop: int = 0
    rows: Sequence[tuple[int, int]] = ()
    """Each one's block, and its place in that."""
    job: Job = Job(Kind.ROW)

    def send(self, link: Link, peer: int) -> None:
        """Without the job's vector."""
        job = self.job
        parts = [np.ravel(part) for part in (self.rows, job.ranks, job.weights)]
        header = [*self[:6], job.kind, job.vector is not None, *map(len, parts)]
        link.send(np.array(header, np.int64), peer, Lane.RULES)
        link.send(np.concatenate(parts, dtype=np.float64), peer, Lane.RULES)

    @classmethod
    def receive(cls, link: Link) -> tuple[Request, bool]:
        """And whether a vector follows."""
        header = link.receive(11, np.int64, 0, Lane.RULES, FOR_EVER).tolist()
        aim, on_cpu, by_card, new_block, start, stop, kind, has_vector, *sizes = header
        body = link.receive(sum(sizes), np.float64, 0, Lane.RULES)
        rows, ranks, weights = np.split(body, np.cumsum(sizes[:2]))
        job = Job(Kind(kind), _whole(ranks), weights)
        places = list(zip(_whole(rows[::2]), _whole(rows[1::2]), strict=True))
        return cls(aim, on_cpu, by_card, new_block, start, stop, places, job), bool(has_vector)


def _whole(numbers: NDArray[np.float64]) -> list[int]:
    return list(map(int, numbers))


class Reply(NamedTuple):
    """Its vectors follow it."""

    vectors: int = 0
    sums: NDArray[np.float64] = NOTHING
    error: Exception | None = None

    @classmethod
    def of(cls, answer: Answer) -> Reply:
        return cls(len(answer.vectors), answer.sums)

    def send(self, link: Link) -> None:
        """Rank 0 listens only when its own share is done."""
        bad_row = self.error.row if isinstance(self.error, NonFiniteRow) else -1
        cause = str(self.error) if isinstance(self.error, DeviceError) else None
        text = (cause or error_line(self.error)).encode() if self.error else b""
        header = np.array([self.vectors, len(self.sums), len(text), bad_row], np.int64)
        for array in (header, self.sums, np.frombuffer(text, np.uint8)):
            link.send(array, 0, Lane.RULES, FOR_EVER)

    @classmethod
    def receive(cls, link: Link, peer: int, seconds: float) -> Reply:
        vectors, count, length, bad_row = link.receive(4, np.int64, peer, Lane.RULES, seconds)
        sums = link.receive(count, np.float64, peer, Lane.RULES, seconds)
        text = link.receive(length, np.uint8, peer, Lane.RULES).tobytes().decode()
        if bad_row >= 0:
            return cls(error=NonFiniteRow(int(bad_row)))
        return cls(int(vectors), sums, DeviceError(f"rank {peer}: {text}") if text else None)
