"""Bounds the bytes that transfers can hold in gRPC's buffers."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from fedserve.runs.errors import Busy
from fedserve.wire.options import MAX_REQUEST_BYTES, STREAM_WINDOW_BYTES

MAX_TRANSFERS_PER_CLIENT = 2  # one may be a dead connection that has not timed out yet
_RETRY_MS = 200


class TransferBudget:
    def __init__(self, limit_bytes: int) -> None:
        self._limit = limit_bytes
        self._used = 0
        self._by_client: Counter[tuple[str, str]] = Counter()

    @contextmanager
    def reserve(self, run: str, client: str, payload_bytes: int) -> Iterator[None]:
        charge = min(payload_bytes, STREAM_WINDOW_BYTES + MAX_REQUEST_BYTES)
        if self._by_client[run, client] >= MAX_TRANSFERS_PER_CLIENT:
            raise Busy(f"{client} has {MAX_TRANSFERS_PER_CLIENT} transfers open", _RETRY_MS)
        if self._used and self._used + charge > self._limit:
            raise Busy("too many bytes are in flight", _RETRY_MS)
        self._used += charge
        self._by_client[run, client] += 1
        try:
            yield
        finally:
            self._used -= charge
            self._by_client[run, client] -= 1
            if not self._by_client[run, client]:
                del self._by_client[run, client]
