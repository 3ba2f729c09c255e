"""Bounds the bytes that transfers can hold in gRPC's buffers.

Bytes pile up only where the server is slower than the link, so a transfer that keeps the server
waiting does not count, and slow sites delay only themselves.
"""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from fedserve.runs.errors import Busy

MAX_TRANSFERS_PER_CLIENT = 2  # one may be a dead connection that has not timed out yet
_RETRY_MS = 200
_SLOW_SECONDS = 0.05  # for one chunk; a chunk that has arrived takes a few passes of the loop


@dataclass(eq=False)
class Share:
    """One transfer's. Enter it for each wait on the peer."""

    nbytes: int
    _waiting_since: float | None = None
    _was_slow: bool = False

    def __enter__(self) -> None:
        self._waiting_since = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self._was_slow, self._waiting_since = self._has_waited(time.monotonic()), None

    def _has_waited(self, now: float) -> bool:
        return now - (self._waiting_since or now) > _SLOW_SECONDS

    def counts(self, now: float) -> bool:
        return not (self._was_slow or self._has_waited(now))


class TransferBudget:
    def __init__(self, limit_bytes: int) -> None:
        self._limit = limit_bytes
        self._shares: set[Share] = set()
        self._counted: set[Share] = set()
        self._used, self._counted_at = 0, 0.0
        self._by_client: Counter[tuple[str, str]] = Counter()

    def __len__(self) -> int:
        return len(self._shares)

    @contextmanager
    def reserve(self, run: str, client: str, nbytes: int) -> Iterator[Share]:
        if self._by_client[run, client] >= MAX_TRANSFERS_PER_CLIENT:
            raise Busy(f"{client} has {MAX_TRANSFERS_PER_CLIENT} transfers open", _RETRY_MS)
        self._recount()
        if self._used and self._used + nbytes > self._limit:
            raise Busy("too many bytes are in flight", _RETRY_MS)
        self._shares.add(share := Share(nbytes))
        self._counted.add(share)
        self._used += nbytes
        self._by_client[run, client] += 1
        try:
            yield share
        finally:
            self._used -= nbytes * (share in self._counted)
            self._shares.remove(share)
            self._counted.discard(share)
            self._by_client[run, client] -= 1
            if not self._by_client[run, client]:
                del self._by_client[run, client]

    def _recount(self) -> None:
        if (now := time.monotonic()) - self._counted_at > _SLOW_SECONDS:
            self._counted = {share for share in self._shares if share.counts(now)}
            self._used, self._counted_at = sum(share.nbytes for share in self._counted), now
