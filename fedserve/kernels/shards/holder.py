"""Every rank but the first: holds a range of columns, and does to them what rank 0 asks."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedserve.errors import DeviceError
from fedserve.kernels.base import Backend, Row, RowStore
from fedserve.kernels.columnwise import Answer
from fedserve.kernels.shards.link import FOR_EVER, Lane, Link
from fedserve.kernels.shards.messages import Aim, Batch, Notice, Reply, Request, Verb
from fedserve.names import error_line


@dataclass
class _Block:
    first_column: int
    row: Callable[[int], Row]
    store: RowStore | None = None
    failure: DeviceError | None = None
    """Of a write, which has no reply."""

    def columns(self, place: int, start: int, stop: int) -> Row:
        if self.failure:
            raise self.failure
        return self.row(place)[start - self.first_column : stop - self.first_column]


class Holder:
    def __init__(self, link: Link, own: Backend, cpu: Backend, spill_dir: Path) -> None:
        self._link, self._own, self._cpu, self._spill_dir = link, own, cpu, spill_dir
        self._blocks: dict[int, _Block] = {}

    def serve(self) -> None:
        """Until rank 0 says to stop. A thread stays blocked, so the process must then just end."""
        threading.Thread(target=self._follow_requests, daemon=True).start()
        batch = Batch()
        while True:
            for notice, data in batch.receive(self._link):
                if notice.verb == Verb.STOP:
                    return
                self._heed(notice, data)

    def _heed(self, notice: Notice, data: memoryview) -> None:
        match notice.verb:
            case Verb.WRITE:
                self._write(self._blocks[notice.block], notice, data)
            case Verb.FREE:
                if (block := self._blocks.pop(notice.block, None)) and block.store:
                    block.store.close()
            case Verb.ECHO:
                self._link.send(np.zeros(1, np.int64), 0, Lane.UPLOADS)

    @staticmethod
    def _write(block: _Block, notice: Notice, data: memoryview) -> None:
        assert block.store
        try:
            block.store.write(notice.slot, notice.byte_offset, data)
        except DeviceError as error:
            block.failure = error

    def _follow_requests(self) -> None:
        try:
            while True:
                self._follow_request()
        except Exception as error:  # in mid-message, so there is no way to reply
            self._link.on_lost(f"rank {self._link.rank} has failed: {error_line(error)}")

    def _follow_request(self) -> None:
        link = self._link
        request, has_vector = Request.receive(link)
        backend = self._cpu if request.on_cpu else self._own
        if has_vector:
            vector = backend.xp.empty(request.stop - request.start, np.float32)
            link.fill_vector(backend, vector, 0, request.by_card, FOR_EVER)
            request = request._replace(job=request.job._replace(vector=vector))
        try:
            answer = self._carry_out(request, backend)
        except Exception as error:
            Reply(error=error).send(link)
            return
        Reply.of(answer).send(link)
        for vector in answer.vectors:
            link.send_vector(backend, vector, 0, request.by_card, FOR_EVER)

    def _carry_out(self, request: Request, backend: Backend) -> Answer:
        start, stop, job = request.start, request.stop, request.job
        rows = [self._blocks[block].columns(place, start, stop) for block, place in request.rows]
        match request.aim:
            case Aim.ANSWER:
                return job.on(backend.matrix(rows))
            case Aim.KEEP:
                kept = job.on(backend.matrix(rows)).vectors
                self._blocks[request.new_block] = _Block(start, kept.__getitem__)
            case Aim.SCALE:
                for row, factor in zip(rows, job.weights, strict=True):
                    row *= np.float32(factor)
            case Aim.OPEN:
                count, budget = job.ranks[0], next(iter(job.ranks[1:]), None)
                store = backend.row_store(
                    count, stop - start, memory_budget=budget, spill_dir=self._spill_dir
                )
                self._blocks[request.new_block] = _Block(start, store.row, store)
        return Answer()
