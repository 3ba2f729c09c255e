"""How far a transfer has come. A terminal is shown that of a long one."""

import sys
import time
from typing import Self

_FIRST_SHOWN_SECONDS, _REDRAW_SECONDS = 2.0, 0.25
_CLEAR_LINE = "\r\x1b[K"


class Progress:
    def __init__(self, what: str, total: int) -> None:
        self.what, self.total = what, total
        self.done = self.furthest = 0
        self._began = time.monotonic()
        self._next_draw, self._is_shown = self._began + _FIRST_SHOWN_SECONDS, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.hide()

    def reach(self, done: int) -> None:
        self.done, self.furthest = done, max(done, self.furthest)
        if (now := time.monotonic()) >= self._next_draw and sys.stderr and sys.stderr.isatty():
            self._next_draw, self._is_shown = now + _REDRAW_SECONDS, True
            rate, total = done / (now - self._began), max(done, self.total, 1)
            _draw(
                f"{self.what}: {done / total:.0%}, {done / 1e6:,.1f} of {total / 1e6:,.1f} MB "
                f"at {rate / 1e6:,.2f} MB/s"
            )

    def hide(self) -> None:
        if self._is_shown:
            self._is_shown = False
            _draw("")


def _draw(line: str) -> None:
    print(_CLEAR_LINE + line, end="", file=sys.stderr, flush=True)
