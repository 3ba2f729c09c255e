"""One channel to a server, and the protocol's calls on it, each tried once."""

import math
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import xxhash

from fedserve.client.channel import Channel
from fedserve.client.progress import Progress
from fedserve.client.sending import Sending
from fedserve.errors import FedserveError
from fedserve.wire import federation_pb2 as pb
from fedserve.wire.chunks import CHUNK_BYTES, MAX_CHUNK_BYTES, bare_chunk
from fedserve.wire.credentials import Credentials
from fedserve.wire.options import MAX_POLL_SECONDS, SERVICE

_CALL_SECONDS = 30
_NEAR_SECONDS = 0.01


class Connection:
    """Many clients may share one, from any thread of the process that made it."""

    def __init__(self, address: str, credentials: Credentials | None = None) -> None:
        self.channel = Channel(address, credentials)
        self._pid = os.getpid()
        self._round_trip_seconds = math.inf

    def close(self) -> None:
        if self._pid == os.getpid():
            self.channel.grpc.close()

    def _method(self, kind: str, name: str) -> Any:
        if self._pid != os.getpid():
            raise FedserveError("a client works only in the process that made it, not after a fork")
        method = getattr(self.channel.grpc, kind)(f"/{SERVICE}/{name}")
        return partial(method, metadata=self.channel.metadata)

    def _unary(self, name: str, request: Any, timeout: float = _CALL_SECONDS) -> bytes:
        began = time.monotonic()
        reply = self._method("unary_unary", name)(request.SerializeToString(), timeout)
        self._note_round_trip(began)
        return bytes(reply)

    def _note_round_trip(self, began: float) -> None:
        self._round_trip_seconds = min(self._round_trip_seconds, time.monotonic() - began)

    def suits_one_message(self, nbytes: int) -> bool:
        """That saves both sides work, but a slow or broken link would lose all of it at once."""
        return nbytes <= MAX_CHUNK_BYTES and self._round_trip_seconds < _NEAR_SECONDS

    def describe(self, caller: pb.Caller) -> pb.DescribeResponse:
        reply = self._unary("Describe", pb.DescribeRequest(caller=caller))
        return pb.DescribeResponse.FromString(reply)

    def poll(self, caller: pb.Caller, evaluates: bool = False) -> pb.PollResponse:
        request = pb.PollRequest(caller=caller, evaluates=evaluates)
        reply = self._unary("Poll", request, MAX_POLL_SECONDS + _CALL_SECONDS)
        return pb.PollResponse.FromString(reply)

    def report(self, request: pb.ReportRequest) -> None:
        self._unary("Report", request)

    def decline(self, request: pb.DeclineRequest) -> None:
        self._unary("Decline", request)

    def leave(self, request: pb.LeaveRequest) -> pb.LeaveResponse:
        return pb.LeaveResponse.FromString(self._unary("Leave", request, timeout=2))

    def download(self, request: pb.DownloadRequest) -> Iterator[memoryview]:
        began = time.monotonic()
        for message in self._method("unary_stream", "Download")(request.SerializeToString()):
            self._note_round_trip(began)
            yield bare_chunk(message) or memoryview(pb.DownloadResponse.FromString(message).chunk)

    def send(
        self,
        header: pb.UploadHeader,
        parts: Sequence[memoryview],
        progress: Progress,
        chunk_bytes: int = CHUNK_BYTES,
    ) -> pb.Receipt:
        sending = Sending(header, parts, self._round_trip_seconds)
        responses = self._method("stream_stream", "Send")(sending.requests(chunk_bytes))
        try:
            return sending.receipt(responses, progress)
        finally:
            responses.cancel()  # in case this thread was interrupted

    def upload(self, header: pb.UploadHeader, chunks: Iterable[bytes]) -> pb.Receipt:
        """Neither paced nor resumed. `chunks` are messages, as `frame` serialises them."""
        messages = chain([pb.UploadRequest(header=header).SerializeToString()], chunks)
        return pb.Receipt.FromString(self._method("stream_unary", "Upload")(messages))


def checksum(parts: Sequence[memoryview]) -> int:
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.intdigest()
