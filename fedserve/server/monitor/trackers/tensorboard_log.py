"""Event files, in a folder for each run."""

from contextlib import suppress
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from fedserve.files import replacing
from fedserve.history import RoundRecord
from fedserve.server.monitor.trackers.base import scalars


class TensorBoardLog:
    def __init__(self, logs: Path, title: str) -> None:
        self._writer = EventFileWriter(str(logs / title))
        self._bookmark, self.last_round = logs / title / "last-round.v1.txt", 0
        with suppress(FileNotFoundError, ValueError):  # then every round is written again
            self.last_round = int(self._bookmark.read_text())

    def add(self, record: RoundRecord) -> None:
        for name, step, value in scalars(record):
            summary = Summary(value=[Summary.Value(tag=name, simple_value=value)])
            self._writer.add_event(Event(wall_time=record.closed_at, step=step, summary=summary))
        self._writer.flush()
        with replacing(self._bookmark) as draft:
            draft.write_text(str(record.number))
        self.last_round = record.number

    def close(self) -> None:
        self._writer.close()
