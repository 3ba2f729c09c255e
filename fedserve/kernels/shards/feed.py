"""Rank 0's end of the uploads' lane: it streams rows out, and keeps a pulse on every rank."""

import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from fedserve.kernels.shards.link import Lane, Link
from fedserve.kernels.shards.messages import MAX_WRITE_BYTES, Notice, Verb

_MOST_UNDER_WAY = 16  # messages; two for each write
_PULSE_SECONDS = 1.0


class _Ended(Exception):
    pass


def _note_end(_: str) -> NoReturn:
    raise _Ended


class Feed:
    def __init__(self, link: Link) -> None:
        self._link, self._peers = link, range(1, link.size)
        self._lock = threading.Lock()
        self._under_way: deque[Callable[[], None]] = deque()
        self._unwanted: SimpleQueue[int] = SimpleQueue()
        self._is_settled = True
        self._stopping = threading.Event()
        self._pulse = threading.Thread(target=self._keep_pulse, name="fedserve-pulse", daemon=True)
        self._pulse.start()

    def write(self, peer: int, block: int, slot: int, offset: int, data: NDArray[np.uint8]) -> None:
        """`data` is the feed's from now on."""
        with self._lock:
            self._is_settled = False
            for first in range(0, len(data), MAX_WRITE_BYTES):
                piece = data[first : first + MAX_WRITE_BYTES]
                self._tell(peer, Notice(Verb.WRITE, block, slot, offset + first, len(piece)))
                self._post(peer, piece)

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
        for peer in self._peers:
            try:
                self._link.send(np.array(Notice(Verb.STOP), np.int64), peer, Lane.UPLOADS)
                self._link.receive(1, np.int64, peer, Lane.UPLOADS)
            except _Ended:
                continue

    def _keep_pulse(self) -> None:
        while not self._stopping.wait(min(_PULSE_SECONDS, self._link.patience / 4)):
            self._echo()

    def _echo(self) -> None:
        with self._lock:
            while not self._unwanted.empty():
                self._tell_all(Notice(Verb.FREE, self._unwanted.get()))
            self._tell_all(Notice(Verb.ECHO))
            self._wait_until(0)
            for peer in self._peers:
                self._link.receive(1, np.int64, peer, Lane.UPLOADS)
            self._is_settled = True

    def _tell_all(self, notice: Notice) -> None:
        for peer in self._peers:
            self._tell(peer, notice)

    def _tell(self, peer: int, notice: Notice) -> None:
        self._post(peer, np.array(notice, np.int64))

    def _post(self, peer: int, array: NDArray[np.generic]) -> None:
        self._wait_until(_MOST_UNDER_WAY - 1)
        self._under_way.append(self._link.start_sending(array, peer, Lane.UPLOADS))

    def _wait_until(self, under_way: int) -> None:
        while len(self._under_way) > under_way:
            self._under_way.popleft()()
