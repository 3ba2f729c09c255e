"""Arrays of numbers between two ranks. Nothing here pickles, and any failure is final."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from enum import IntEnum
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from fedserve.kernels.base import Backend, Vector
from fedserve.names import one_line

log = logging.getLogger("fedserve")

FOR_EVER = 1e9  # seconds


class Lane(IntEnum):
    """Each keeps its own order, so that an upload never waits for another run's rule."""

    UPLOADS = 0
    RULES = 1


def end_process(cause: str) -> NoReturn:
    """As a crash would, which loses nothing. An exception could end a round that should resume."""
    log.critical("%s; exiting, so that torchrun can restart the ranks", cause)
    os._exit(1)


class Link:
    def __init__(self, hosts: Any, cards: Any | None, patience: float) -> None:
        """`hosts` is a Gloo group, and `cards` an NCCL one."""
        self._hosts, self._cards, self.patience = hosts, cards, patience
        self.rank, self.size = int(hosts.rank()), int(hosts.size())
        self.joins_cards = cards is not None
        self.moved = {lane.name.lower(): 0 for lane in Lane}
        """Bytes, in both directions."""
        self.on_lost: Callable[[str], NoReturn] = end_process

    @contextmanager
    def _with(self, peer: int) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.on_lost(f"rank {peer} has died or hangs ({one_line(str(error), 200)})")

    def _start(self, call: Any, tensor: torch.Tensor, peer: int, lane: Lane) -> Callable[..., None]:
        self.moved[lane.name.lower()] += tensor.nbytes
        with self._with(peer):
            work = call([tensor], peer, int(lane))

        def wait(seconds: float | None = None) -> None:
            with self._with(peer):
                work.wait(timedelta(seconds=seconds or self.patience))

        return wait

    def start_sending(self, array: NDArray[Any], peer: int, lane: Lane) -> Callable[..., None]:
        """Leave the array alone until the function that this returns has waited for it."""
        tensor = torch.from_numpy(np.require(array, requirements=("C", "W")))
        return self._start(self._hosts.send, tensor, peer, lane)

    def send(
        self, array: NDArray[Any], peer: int, lane: Lane, seconds: float | None = None
    ) -> None:
        if array.size:
            self.start_sending(array, peer, lane)(seconds)

    def fill(
        self, array: NDArray[Any], peer: int, lane: Lane, seconds: float | None = None
    ) -> None:
        if array.size:
            self._start(self._hosts.recv, torch.from_numpy(array), peer, lane)(seconds)

    def receive(
        self, count: int, dtype: DTypeLike, peer: int, lane: Lane, seconds: float | None = None
    ) -> NDArray[Any]:
        self.fill(array := np.empty(count, dtype), peer, lane, seconds)
        return array

    def send_vector(
        self, backend: Backend, vector: Vector, peer: int, by_card: bool, seconds: float
    ) -> None:
        if by_card and self._cards:
            self._start(self._cards.send, backend.to_torch(vector), peer, Lane.RULES)(seconds)
        else:
            self.send(backend.to_host(vector), peer, Lane.RULES, seconds)

    def fill_vector(
        self, backend: Backend, vector: Vector, peer: int, by_card: bool, seconds: float
    ) -> None:
        if by_card and self._cards:
            self._start(self._cards.recv, backend.to_torch(vector), peer, Lane.RULES)(seconds)
        elif isinstance(vector, np.ndarray):
            self.fill(vector, peer, Lane.RULES, seconds)
        else:
            values = self.receive(len(vector), np.float32, peer, Lane.RULES, seconds)
            vector[...] = backend.from_host(values)
