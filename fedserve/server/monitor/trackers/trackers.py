"""Keeps a feed for each tracker of each run."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fedserve.history import RoundRecord
from fedserve.names import without_password
from fedserve.runs.host import RunHost
from fedserve.runs.run import Run
from fedserve.server.monitor.logs import Throttle
from fedserve.server.monitor.trackers.base import Tracker, title
from fedserve.server.monitor.trackers.feed import Feed, Opener
from fedserve.server.monitor.trackers.mlflow_run import MlflowRun

log = logging.getLogger("fedserve")

_CLOSING_SECONDS = 10


class Trackers:
    def __init__(self, host: RunHost) -> None:
        self._host = host
        self._feeds: dict[str, dict[str, Feed]] = {}
        host.listeners.append(self._on_round)

    def catch_up(self) -> None:
        """On what a crash kept from them, or what came before they were named."""
        for run in self._host.runs.values():
            if last := run.snapshot(with_sites=False).last_round:
                self._reach(run, last.number, is_new=False)

    def _on_round(self, name: str, record: RoundRecord) -> None:
        if run := self._host.runs.get(name):
            self._reach(run, record.number, True, record.status == "evaluated")

    def _reach(self, run: Run, number: int, is_new: bool, is_amended: bool = False) -> None:
        tracking = run.config.tracking
        wanted: dict[str, Opener] = {}
        if tracking.tensorboard:
            wanted[f"TensorBoard in {tracking.tensorboard}"] = partial(
                _tensorboard, tracking.tensorboard, run.name
            )
        if uri := tracking.mlflow:
            wanted[f"MLflow at {without_password(uri)}"] = lambda first: MlflowRun(
                uri, title(run.name, first)
            )
        if run.on_round:
            callback = _Callback(lambda: self._host.runs[run.name], number - is_new)
            wanted["`on_round`"] = lambda _: callback
        feeds = self._feeds.setdefault(run.name, {})
        for key in feeds.keys() - wanted.keys():
            feeds.pop(key).close()
        for key, opener in wanted.items():
            if key not in feeds:
                feeds[key] = Feed(key, run.name, run.folder, opener)
            feeds[key].reach(number, is_amended)

    async def close(self) -> None:
        feeds = [feed for own in self._feeds.values() for feed in own.values()]
        until = time.monotonic() + _CLOSING_SECONDS
        for feed in feeds:
            feed.close()
        for feed in feeds:
            await asyncio.to_thread(feed.thread.join, max(0, until - time.monotonic()))
            if feed.thread.is_alive():
                log.warning("%s has not had the last rounds", feed.what, extra={"run": feed.run})


def _tensorboard(logs: Path, run: str, first: RoundRecord) -> Tracker:
    from fedserve.server.monitor.trackers.tensorboard_log import TensorBoardLog

    return TensorBoardLog(logs, title(run, first))


class _Callback:
    """It gets each round once, whether or not it raises."""

    def __init__(self, run: Callable[[], Run], last_round: int) -> None:
        self._run, self.last_round, self._complaints = run, last_round, Throttle()

    def add(self, record: RoundRecord) -> None:
        self.last_round, run = record.number, self._run()
        try:
            if run.on_round:
                run.on_round(record)
        except (Exception, SystemExit):
            if self._complaints.allows():
                text = "the task's `on_round` fails for round %d"
                log.exception(text, self.last_round, extra={"run": run.name})

    def close(self) -> None:
        pass
