"""Rank 0's end of the uploads' lane: it streams rows out, and keeps a pulse on every rank."""

import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from fedserve.kernels.shards.link import Lane, Link
from fedserve.kernels.shards.messages import BATCH_BYTES, Batch, Notice, Verb

_MOST_UNDER_WAY = 2  # batches
_PULSE_SECONDS = 1.0


class _Ended(Exception):
    pass


def _note_end(_: str) -> NoReturn:
    raise _Ended


class Feed:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._batches = {peer: Batch() for peer in range(1, link.size)}
        self._lock = threading.Lock()
        self._under_way: deque[Callable[[], Batch]] = deque()
        self._spare = [Batch() for _ in range(_MOST_UNDER_WAY)]
        self._unwanted: SimpleQueue[int] = SimpleQueue()
        self._is_settled = True
        self._stopping = threading.Event()
        self._pulse = threading.Thread(target=self._keep_pulse, name="fedserve-pulse", daemon=True)
        self._pulse.start()

    def write(self, peer: int, block: int, slot: int, offset: int, data: NDArray[np.uint8]) -> None:
        with self._lock:
            self._is_settled = False
            for first in range(0, len(data), BATCH_BYTES):
                piece = data[first : first + BATCH_BYTES]
                notice = Notice(Verb.WRITE, block, slot, offset + first, len(piece))
                self._tell(peer, notice)[:] = piece

    def free(self, block: int) -> None:
        """Takes no lock, as the garbage collector may call it anywhere."""
        self._unwanted.put(block)

    def settle(self) -> None:
        """Returns when every rank has done all that it was told."""
        if not (self._is_settled and self._unwanted.empty()):
            self._echo()

    def stop(self) -> None:
        """Returns when the other ranks have ended."""
        self._stopping.set()
        self._pulse.join()
        self._link.on_lost = _note_end
        for peer in self._batches:
            try:
                (batch := Batch()).add(Notice(Verb.STOP))
                batch.start_sending(self._link, peer)()
                self._link.receive(1, np.int64, peer, Lane.UPLOADS)
            except _Ended:
                continue

    def _keep_pulse(self) -> None:
        while not self._stopping.wait(min(_PULSE_SECONDS, self._link.patience / 4)):
            self._echo()

    def _echo(self) -> None:
        with self._lock:
            while not self._unwanted.empty():
                block = self._unwanted.get()
                for peer in self._batches:
                    self._tell(peer, Notice(Verb.FREE, block))
            for peer in self._batches:
                self._tell(peer, Notice(Verb.ECHO))
                self._flush(peer)
            while self._under_way:
                self._spare.append(self._under_way.popleft()())
            for peer in self._batches:
                self._link.receive(1, np.int64, peer, Lane.UPLOADS)
            self._is_settled = True

    def _tell(self, peer: int, notice: Notice) -> NDArray[np.uint8]:
        """Returns the room for its bytes."""
        if not self._batches[peer].has_room_for(notice):
            self._flush(peer)
        return self._batches[peer].add(notice)

    def _flush(self, peer: int) -> None:
        self._under_way.append(self._batches[peer].start_sending(self._link, peer))
        self._batches[peer] = self._spare.pop() if self._spare else self._under_way.popleft()()
