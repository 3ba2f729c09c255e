"""Keeps each pass of the event loop short, so that no call waits behind a thousand others."""

import asyncio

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
