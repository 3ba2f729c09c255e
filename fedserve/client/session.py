"""One identity's calls in one run, retried until they get through."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedserve.client.connection import Connection
from fedserve.client.reporting import Reporter
from fedserve.client.retry import Retrier
from fedserve.tensors.layout import TensorSpec
from fedserve.wire import federation_pb2 as pb
from fedserve.wire.chunks import frame
from fedserve.wire.layouts import from_messages

Upload = tuple[pb.UploadHeader, Sequence[memoryview]]

_FINAL_MODEL_SECONDS = 60  # once its run is over, a server may be stopped at any moment


class Session:
    def __init__(self, connection: Connection, caller: pb.Caller, patience: float | None) -> None:
        self.connection = connection
        self._retrying = Retrier(connection.channel, patience)
        self.description = self._retrying(lambda: connection.describe(caller))
        self._retrying.exit_after_seconds = self.description.exit_after_seconds
        self.caller = self.description.caller
        self.layout = from_messages(self.description.tensors, self.description.local)
        self.reporter = Reporter()
        self.latest = pb.PollResponse()
        """The last that brought an assignment."""

    def config(self) -> dict[str, Any]:
        return dict(json.loads(self.latest.config_json or self.description.config_json))

    def poll(self, evaluates: bool = False) -> pb.PollResponse:
        news = self._retrying(lambda: self.connection.poll(self.caller, evaluates))
        if news.HasField("assignment"):
            self.latest = news
        finished = news.HasField("finished")
        self._retrying.exit_after_seconds = (
            _FINAL_MODEL_SECONDS if finished else news.exit_after_seconds
        )
        return news

    def download(self, hash_: str, specs: Sequence[TensorSpec]) -> NDArray[np.uint8]:
        nbytes = sum(spec.nbytes for spec in specs)
        return self._retrying(lambda: self.connection.download(self.caller, hash_, nbytes))

    def correction(self) -> NDArray[np.float32]:
        nbytes = 4 * self.layout.parameter_count
        payload = self._retrying(lambda: self.connection.download(self.caller, None, nbytes))
        return payload.view(np.float32)

    def report(self, model_hash: str, metrics: dict[str, float], examples: int) -> None:
        request = pb.ReportRequest(
            caller=self.caller, model_hash=model_hash, metrics=metrics, num_examples=examples
        )
        self._retrying(lambda: self.connection.report(request))

    def upload(self, header: pb.UploadHeader, parts: Sequence[memoryview]) -> pb.Receipt:
        return self._retrying(lambda: self.connection.upload(header, frame(parts)))

    def decline(self, number: int, reason: str, layout_mismatch: bool = False) -> None:
        request = pb.DeclineRequest(
            caller=self.caller, round=number, reason=reason, layout_mismatch=layout_mismatch
        )
        self._retrying(lambda: self.connection.decline(request))

    def leave(self, request: pb.LeaveRequest, kept: Upload | None, patience: float) -> None:
        """`kept` is an accepted upload, which a server that has restarted since asks for again."""
        request.caller.CopyFrom(self.caller)
        request.kept_round = kept[0].assignment.round if kept else 0

        def call() -> None:
            if self.connection.leave(request).send_again and kept:
                self.connection.upload(kept[0], frame(kept[1]))
                self.connection.leave(request)

        Retrier(self.connection.channel, patience, quiet=True)(call)
