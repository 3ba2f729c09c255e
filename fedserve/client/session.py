"""One identity's calls in one run, retried until they get through."""

import json
import logging
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import grpc
import numpy as np
from numpy.typing import NDArray

from fedserve.client.connection import Connection
from fedserve.client.progress import Progress
from fedserve.client.reporting import Reporter
from fedserve.client.retry import DamagedTransfer, Retrier
from fedserve.tensors.layout import unpack
from fedserve.tensors.state import Arrays
from fedserve.wire import federation_pb2 as pb
from fedserve.wire.chunks import CHUNK_BYTES, MAX_CHUNK_BYTES, download_hash
from fedserve.wire.layouts import from_messages

log = logging.getLogger("fedserve")

Upload = tuple[pb.UploadHeader, Sequence[memoryview]]

_FINAL_MODEL_SECONDS = 60  # once its run is over, a server may be stopped at any moment
_SMALL_CHUNK_BYTES = 16 << 10


class Session:
    def __init__(self, connection: Connection, caller: pb.Caller, patience: float | None) -> None:
        self.connection = connection
        self._retrying = Retrier(connection.channel, patience)
        self.description = self._retrying(lambda: connection.describe(caller))
        self._retrying.exit_after_seconds = self.description.exit_after_seconds
        self.caller = self.description.caller
        self.layout = from_messages(self.description.tensors, self.description.local)
        self.privacy = self.description.privacy if self.description.HasField("privacy") else None
        self.reporter = Reporter()
        self._sender = secrets.randbits(64)
        self.latest = pb.PollResponse()
        """The last that brought an assignment."""

    def config(self) -> dict[str, Any]:
        return dict(json.loads(self.latest.config_json or self.description.config_json))

    def poll(self, evaluates: bool = False) -> pb.PollResponse:
        news = self._retrying(lambda: self.connection.poll(self.caller, evaluates))
        if news.HasField("privacy"):
            if news.privacy.is_spent and not (self.privacy and self.privacy.is_spent):
                log.warning("%s has spent its privacy budget", self.caller.client_id)
            self.privacy = news.privacy
        if news.HasField("assignment"):
            self.latest = news
        finished = news.HasField("finished")
        self._retrying.exit_after_seconds = (
            _FINAL_MODEL_SECONDS if finished else news.exit_after_seconds
        )
        return news

    def receive(
        self,
        request: pb.DownloadRequest,
        progress: Progress,
        take: Callable[[int, memoryview], None],
        is_right: Callable[[], bool] = lambda: True,
    ) -> None:
        """Gives `take` each chunk after its offset; from the start again unless it `is_right`."""
        request.caller.CopyFrom(self.caller)
        request.large_chunks = self.connection.suits_one_message(progress.total)

        def call() -> None:
            request.offset = progress.done
            try:
                for chunk in self.connection.download(request):
                    take(progress.done, chunk)
                    progress.reach(progress.done + len(chunk))
            finally:
                request.large_chunks = False
            if not is_right():
                progress.reach(0)
                raise DamagedTransfer("the download does not match its hash")

        with progress:
            self._retrying(call, progress)

    def fill(
        self, payload: NDArray[np.uint8], request: pb.DownloadRequest, is_right: Callable[[], bool]
    ) -> None:
        target, progress = payload.data, Progress("downloading", len(payload))

        def take(offset: int, chunk: memoryview) -> None:
            target[offset : offset + len(chunk)] = chunk[: max(0, len(target) - offset)]

        self.receive(request, progress, take, lambda: progress.done == len(target) and is_right())

    def frozen(self) -> Arrays:
        specs, hash_ = self.layout.frozen, self.description.frozen_hash
        payload = np.empty(sum(spec.nbytes for spec in specs), np.uint8)
        request = pb.DownloadRequest(hash=hash_)
        self.fill(payload, request, lambda: download_hash([payload.data]) == hash_)
        return unpack(specs, payload)

    def correction(self) -> NDArray[np.float32]:
        payload = np.empty(4 * self.layout.parameter_count, np.uint8)
        self.fill(payload, pb.DownloadRequest(correction=True), lambda: True)
        return payload.view(np.float32)

    def report(self, model_hash: str, metrics: dict[str, float], examples: int) -> None:
        request = pb.ReportRequest(
            caller=self.caller, model_hash=model_hash, metrics=metrics, num_examples=examples
        )
        self._retrying(lambda: self.connection.report(request))

    def upload(self, header: pb.UploadHeader, parts: Sequence[memoryview]) -> pb.Receipt:
        header.sender, header.resume = self._sender, False
        is_one = self.connection.suits_one_message(header.payload_bytes)
        chunk_bytes = MAX_CHUNK_BYTES if is_one else CHUNK_BYTES

        def call() -> pb.Receipt:
            nonlocal chunk_bytes
            try:
                return self.connection.send(header, parts, progress, chunk_bytes)
            except grpc.RpcError as error:
                is_slow = error.code() == grpc.StatusCode.DEADLINE_EXCEEDED  # for a whole chunk?
                chunk_bytes = min(chunk_bytes, _SMALL_CHUNK_BYTES if is_slow else CHUNK_BYTES)
                raise
            finally:
                header.resume = True

        with Progress("uploading", header.payload_bytes) as progress:
            return self._retrying(call, progress)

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
                with Progress("uploading", kept[0].payload_bytes) as progress:
                    self.connection.send(*kept, progress)
                self.connection.leave(request)

        Retrier(self.connection.channel, patience, quiet=True)(call)
