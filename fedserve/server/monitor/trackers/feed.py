"""Feeds one tracker from the audit record, on a thread of its own.

Nothing is queued: a tracker that is slow, broken or new catches up from the state directory.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from fedserve.history import RoundRecord
from fedserve.names import error_line, without_password
from fedserve.server.monitor.trackers.base import Tracker
from fedserve.store.reader import RunReader

log = logging.getLogger("fedserve")

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0
_RECORDS_PER_READ = 100

Opener = Callable[[RoundRecord], Tracker]
"""Gets the run's first record."""


class Feed:
    def __init__(self, what: str, run: str, folder: Path, opener: Opener) -> None:
        self.what, self.run, self._folder, self._opener = what, run, folder, opener
        self._tracker: Tracker | None = None
        self._wanted, self._is_amended = 0, False
        self._news, self._closing = threading.Event(), threading.Event()
        self.thread = threading.Thread(target=self._work, name="fedserve-tracker", daemon=True)
        self.thread.start()

    def reach(self, number: int, is_amended: bool) -> None:
        """The record of a final evaluation grows if a site comes late."""
        self._wanted, self._is_amended = number, is_amended
        self._news.set()

    def close(self) -> None:
        """The thread ends once it has caught up, or failed to."""
        self._closing.set()
        self._news.set()

    def _work(self) -> None:
        pause, is_last = _FIRST_PAUSE, False
        while not is_last:
            self._news.wait()
            self._news.clear()
            is_last = self._closing.is_set()
            try:
                self._catch_up()
                pause = _FIRST_PAUSE
            except Exception as error:
                if pause == _FIRST_PAUSE:
                    text = "%s fails, and will be tried again; no round is lost: %s"
                    log.warning(
                        text,
                        self.what,
                        without_password(error_line(error)),
                        extra={"run": self.run},
                    )
                self._close_tracker()
                self._closing.wait(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
                self._news.set()
        self._close_tracker()

    def _catch_up(self) -> None:
        if not (wanted := self._wanted):
            return
        tracker = self._tracker = self._tracker or self._opener(self._records_after(0)[0])
        if self._is_amended:
            tracker.last_round, self._is_amended = min(tracker.last_round, wanted - 1), False
        while tracker.last_round < wanted and (
            records := [x for x in self._records_after(tracker.last_round) if x.number <= wanted]
        ):
            for record in records:
                tracker.add(record)

    def _records_after(self, number: int) -> list[RoundRecord]:
        """No read stays open while a tracker takes its time."""
        with RunReader(self._folder) as stored:
            return list(islice(stored.history(number), _RECORDS_PER_READ))

    def _close_tracker(self) -> None:
        tracker, self._tracker = self._tracker, None
        if tracker:
            with suppress(Exception):
                tracker.close()
