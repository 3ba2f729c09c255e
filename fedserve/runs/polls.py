"""Long polls that are waiting for news."""

import asyncio
from collections.abc import Iterable

from fedserve.runs.errors import Busy
from fedserve.runs.pacing import LoopPacer

MAX_POLLS_PER_CLIENT = 4


class WaitingPolls:
    def __init__(self) -> None:
        self._waiting: dict[str, list[asyncio.Event]] = {}
        self._pacer = LoopPacer()

    def __contains__(self, client: str) -> bool:
        return client in self._waiting

    async def wait(self, client: str, seconds: float) -> None:
        events = self._waiting.setdefault(client, [])
        if len(events) >= MAX_POLLS_PER_CLIENT:
            raise Busy(f"{client} has {len(events)} polls open", round(seconds * 1000))
        events.append(event := asyncio.Event())
        timer = asyncio.get_running_loop().call_later(seconds, event.set)
        try:
            await event.wait()
            await self._pacer.step(len(self._waiting))  # a round may wake a thousand at once
        finally:
            timer.cancel()
            events.remove(event)
            if not events:
                del self._waiting[client]

    def wake(self, clients: Iterable[str] | None = None) -> None:
        """Ends these clients' polls, or everyone's."""
        for client in self._waiting if clients is None else clients:
            for event in self._waiting.get(client, ()):
                event.set()
