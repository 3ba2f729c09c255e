"""Rank 0's view of the others: it hands out a request, does its own share, and gathers theirs."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from itertools import count, pairwise

import numpy as np

from fedserve.errors import NonFiniteRow
from fedserve.kernels.base import Backend, Vector
from fedserve.kernels.columnwise import Answer
from fedserve.kernels.shards.feed import Feed
from fedserve.kernels.shards.link import Link
from fedserve.kernels.shards.messages import Aim, Reply, Request

# A rank that still has a pulse counts as hung only when it is slower than these.
_VALUES_A_SECOND, _PAIRS_A_SECOND, _COMPILING_SECONDS = 5e6, 2e9, 600


class Block:
    """Some rows that the ranks hold for as long as this object lives."""

    def __init__(self, number: int, bounds: Sequence[int]) -> None:
        self.number, self.bounds = number, bounds
        """Rank r has the columns from `bounds[r]` to `bounds[r + 1]`."""

    def shares(self, start: int, stop: int, unit: int = 1) -> Iterator[tuple[int, int, int]]:
        """(rank, start, stop) for each rank that has a part of this range; `unit` to a column."""
        for rank, (first, last) in enumerate(pairwise(self.bounds)):
            if max(start, unit * first) < min(stop, unit * last):
                yield rank, max(start, unit * first), min(stop, unit * last)


class Ranks:
    def __init__(self, link: Link, device: str) -> None:
        """`device` is the one on which rank 0 has joined."""
        self.link, self.feed, self.device = link, Feed(link), device
        self._turn = threading.Lock()  # between the runs of a server
        self._numbers = count(1)

    def new_block(self, bounds: Sequence[int]) -> Block:
        block = Block(next(self._numbers), bounds)
        weakref.finalize(block, self.feed.free, block.number)
        return block

    def ask(
        self, request: Request, like: Block, local: Backend, own_share: Callable[[], Answer]
    ) -> Answer:
        """`own_share` is called if rank 0 has any of the columns. Sums are added in rank order."""
        job, start, width = request.job, request.start, request.stop - request.start
        shares = list(like.shares(start, request.stop))
        others = [share for share in shares if share[0]]
        seconds = self._patience_for(request)
        with self._turn:
            self.feed.settle()
            for peer, first, last in others:
                request._replace(start=first, stop=last).send(self.link, peer)
                if job.vector is not None:
                    part = job.vector[first - start : last - start]
                    self.link.send_vector(local, part, peer, request.by_card, seconds)
            vectors: list[Vector] = []
            replies = []
            for rank, first, last in shares:
                columns = slice(first - start, last - start)
                if rank == 0:
                    replies.append(_own_reply(own_share, local, vectors, width))
                    continue
                replies.append(reply := Reply.receive(self.link, rank, seconds))
                try:
                    _make_room(vectors, reply.vectors, local, width)
                except Exception as error:  # with a reply half read, the link is of no more use
                    self.link.on_lost(f"rank 0 has no room for a result: {error}")
                for vector in vectors[: reply.vectors]:
                    self.link.fill_vector(local, vector[columns], rank, request.by_card, seconds)
        if errors := [reply.error for reply in replies if reply.error]:
            raise min(
                errors, key=lambda error: error.row if isinstance(error, NonFiniteRow) else -1
            )
        return Answer(vectors, sum((reply.sums for reply in replies[1:]), replies[0].sums))

    def _patience_for(self, request: Request) -> float:
        if request.aim == Aim.OPEN:
            return self.link.patience + _COMPILING_SECONDS
        n = len(request.rows)
        values = n * (request.stop - request.start)
        return self.link.patience + values / _VALUES_A_SECOND + n * values / _PAIRS_A_SECOND


def _make_room(vectors: list[Vector], count: int, local: Backend, width: int) -> None:
    vectors += [local.xp.empty(width, np.float32) for _ in range(len(vectors), count)]


def _own_reply(
    own_share: Callable[[], Answer], local: Backend, vectors: list[Vector], width: int
) -> Reply:
    """An error waits until the others have been heard, or they would be left in mid-reply."""
    try:
        answer = own_share()
        _make_room(vectors, len(answer.vectors), local, width)
        for vector, part in zip(vectors, answer.vectors, strict=True):
            vector[: len(part)] = part
    except Exception as error:
        return Reply(error=error)
    return Reply.of(answer)
