"""Which clients are there to be selected."""

from collections import OrderedDict
from collections.abc import Iterator


class Presence:
    def __init__(self, idle_seconds: float) -> None:
        self._idle_seconds = idle_seconds
        self._last_seen: OrderedDict[str, float] = OrderedDict()  # oldest first

    def seen(self, client: str, now: float) -> None:
        self._last_seen[client] = now
        self._last_seen.move_to_end(client)

    def forget(self, client: str) -> None:
        self._last_seen.pop(client, None)

    def expire(self, now: float) -> None:
        while self._last_seen and now - next(iter(self._last_seen.values())) > self._idle_seconds:
            self._last_seen.popitem(last=False)

    def __contains__(self, client: str) -> bool:
        return client in self._last_seen

    def __iter__(self) -> Iterator[str]:
        return iter(self._last_seen)

    def __len__(self) -> int:
        return len(self._last_seen)
