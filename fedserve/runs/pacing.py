"""Keeps each pass of the event loop short, so that no call waits behind a thousand others."""

import asyncio
import types
from collections.abc import Callable, Coroutine, Generator
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

_STEPS_PER_PASS = 8
_FEW_CALLS = 32


class LoopPacer:
    """Nothing is held after `step` returns, so a slow client cannot block a fast one."""

    def __init__(self) -> None:
        self._steps = asyncio.Semaphore(_STEPS_PER_PASS)

    async def step(self, open_calls: int) -> None:
        """Returns at once, unless this pass of the loop has had its share of steps."""
        if open_calls > _FEW_CALLS:  # else no pass is long, and pacing would only add passes
            await self._steps.acquire()
            asyncio.get_running_loop().call_soon(self._steps.release)

    @types.coroutine
    def paced(self, work: Coroutine[Any, Any, T], open_calls: int) -> Generator[Any, None, T]:
        """Awaits `work`, with a step wherever it wakes up.

        gRPC copies a message as its read wakes up, and hundreds of reads may end together.
        """
        resume: Callable[[], Any] = partial(work.send, None)
        while True:
            try:
                awaited = resume()
            except StopIteration as end:
                return end.value
            try:
                yield awaited
                yield from self.step(open_calls).__await__()
                resume = partial(work.send, None)
            except BaseException as error:  # a cancellation too: it is the work's to handle
                resume = partial(work.throw, error)
