"""One channel to a server, and the protocol's calls on it, each tried once."""

import os
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from fedserve.client.channel import Channel
from fedserve.errors import FedserveError
from fedserve.wire import federation_pb2 as pb
from fedserve.wire.chunks import bare_chunk
from fedserve.wire.credentials import Credentials
from fedserve.wire.options import MAX_POLL_SECONDS, SERVICE

_CALL_SECONDS = 30


class DamagedDownload(FedserveError):
    pass


class Connection:
    """Many clients may share one, from any thread of the process that made it."""

    def __init__(self, address: str, credentials: Credentials | None = None) -> None:
        self.channel = Channel(address, credentials)
        self._pid = os.getpid()

    def close(self) -> None:
        if self._pid == os.getpid():
            self.channel.grpc.close()

    def _method(self, kind: str, name: str) -> Any:
        if self._pid != os.getpid():
            raise FedserveError("a client works only in the process that made it, not after a fork")
        method = getattr(self.channel.grpc, kind)(f"/{SERVICE}/{name}")
        return partial(method, metadata=self.channel.metadata)

    def _unary(self, name: str, request: Any, timeout: float = _CALL_SECONDS) -> bytes:
        return bytes(self._method("unary_unary", name)(request.SerializeToString(), timeout))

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

    def download(self, caller: pb.Caller, hash_: str | None, nbytes: int) -> NDArray[np.uint8]:
        """Without a hash, of the site's correction."""
        request = pb.DownloadRequest(
            caller=caller, hash=hash_, correction=hash_ is None
        ).SerializeToString()
        payload, digest, filled = np.empty(nbytes, np.uint8), xxhash.xxh3_128(), 0
        for message in self._method("unary_stream", "Download")(request):
            chunk = bare_chunk(message) or pb.DownloadResponse.FromString(message).chunk
            payload.data[filled : filled + len(chunk)] = chunk[: max(0, nbytes - filled)]
            digest.update(chunk)
            filled += len(chunk)
        if filled != nbytes or hash_ not in (None, digest.hexdigest()):
            raise DamagedDownload("the download does not match its hash")
        return payload

    def upload(self, header: pb.UploadHeader, chunks: Iterable[bytes]) -> pb.Receipt:
        """`chunks` are serialised messages, as `fedserve.wire.chunks.frame` makes them."""
        messages = chain([pb.UploadRequest(header=header).SerializeToString()], chunks)
        return pb.Receipt.FromString(self._method("stream_unary", "Upload")(messages))


def checksum(parts: Sequence[memoryview]) -> int:
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.intdigest()
