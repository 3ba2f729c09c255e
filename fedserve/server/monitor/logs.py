"""Log lines, as text or JSON. Each is one line, whatever a client put in it, and names its run."""

import json
import logging
import time
from collections import deque
from datetime import UTC, datetime

from fedserve.names import one_line
from fedserve.runs.worker import current_run

_MAX_MESSAGE = 4000


class Throttle:
    """Twenty lines a minute, for what a caller could repeat until the disk is full."""

    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=20)

    def allows(self) -> bool:
        now = time.monotonic()
        if len(self._times) == self._times.maxlen and now - self._times[0] < 60:
            return False
        self._times.append(now)
        return True


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        run = getattr(record, "run", current_run.get())
        message = one_line(record.getMessage(), _MAX_MESSAGE)
        line = f"{self.formatTime(record)} {record.levelname} {f'[{run}] ' if run else ''}{message}"
        trace = self.formatException(record.exc_info).splitlines() if record.exc_info else []
        return "\n    ".join([line, *map(one_line, trace)])


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "run": getattr(record, "run", current_run.get()),
            "message": record.getMessage()[:_MAX_MESSAGE],
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure_logging(as_json: bool, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if as_json else _Text())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("fedserve").setLevel(level.upper())
