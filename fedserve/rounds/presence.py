"""Which clients are there to be selected."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice, takewhile


class Presence:
    def __init__(self, idle_seconds: float) -> None:
        self.idle_seconds = idle_seconds
        self._last_seen: OrderedDict[str, float] = OrderedDict()  # oldest first

    def seen(self, client: str, now: float) -> None:
        self._last_seen[client] = now
        self._last_seen.move_to_end(client)

    def forget(self, client: str) -> None:
        self._last_seen.pop(client, None)

    def _idle_too_long(self, now: float) -> int:
        cutoff = now - self.idle_seconds
        return sum(1 for _ in takewhile(lambda seen: seen < cutoff, self._last_seen.values()))

    def expire(self, now: float) -> None:
        for _ in range(self._idle_too_long(now)):
            self._last_seen.popitem(last=False)

    def at(self, now: float) -> Iterator[str]:
        return islice(self._last_seen, self._idle_too_long(now), None)

    def count(self, now: float) -> int:
        return len(self._last_seen) - self._idle_too_long(now)

    def has(self, client: str, now: float) -> bool:
        return self._last_seen.get(client, -math.inf) >= now - self.idle_seconds

    def __contains__(self, client: str) -> bool:
        return client in self._last_seen

    def __iter__(self) -> Iterator[str]:
        return iter(self._last_seen)

    def __len__(self) -> int:
        return len(self._last_seen)
