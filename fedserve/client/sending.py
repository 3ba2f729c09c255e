"""One try at an upload, which goes on from where the last one broke off."""

import threading
from collections.abc import Iterable, Iterator, Sequence

from fedserve.client.progress import Progress
from fedserve.client.retry import DamagedTransfer
from fedserve.wire import federation_pb2 as pb
from fedserve.wire.chunks import after, frame
from fedserve.wire.options import LEAST_AHEAD_BYTES

_FASTEST_LINK = 250e6  # bytes a second


class Sending:
    """It runs no further ahead than the link can hold: more would only wait in the server."""

    def __init__(
        self, header: pb.UploadHeader, parts: Sequence[memoryview], round_trip_seconds: float
    ) -> None:
        self._header, self._parts = header, parts
        self._ahead = max(LEAST_AHEAD_BYTES, round_trip_seconds * _FASTEST_LINK)
        self._received: int | None = None if header.resume else 0
        self._news, self._is_over = threading.Condition(), False

    def requests(self, chunk_bytes: int) -> Iterator[bytes]:
        """gRPC draws them on a thread of its own."""
        yield pb.UploadRequest(header=self._header).SerializeToString()
        if not self._may_send(0):
            return
        sent = self._received or 0
        for message in frame(after(self._parts, sent), chunk_bytes):
            if not self._may_send(sent):
                return
            yield message
            sent += chunk_bytes

    def _may_send(self, sent: int) -> bool:
        with self._news:
            while not self._is_over and (
                self._received is None or sent - self._received >= self._ahead
            ):
                self._news.wait()
            return not self._is_over

    def receipt(self, responses: Iterable[bytes], progress: Progress) -> pb.Receipt:
        receipt = None
        try:
            for response in map(pb.SendResponse.FromString, responses):
                if response.HasField("receipt"):
                    receipt = response.receipt
                    continue
                with self._news:
                    self._received = response.received
                    self._news.notify()
                progress.reach(response.received)
        finally:
            with self._news:
                self._is_over = True
                self._news.notify()
        if receipt is None:
            raise DamagedTransfer("the upload ended without a receipt")
        return receipt
