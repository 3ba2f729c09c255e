"""One identity's calls in one run, retried until they get through."""

import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from fedserve.client.connection import Connection
from fedserve.client.retry import retrying
from fedserve.tensors.layout import TensorSpec, unpack
from fedserve.tensors.state import Arrays
from fedserve.wire import federation_pb2 as pb
from fedserve.wire.chunks import frame
from fedserve.wire.layouts import from_messages

T = TypeVar("T")


class Session:
    def __init__(self, connection: Connection, caller: pb.Caller, patience: float | None) -> None:
        self.connection, self.patience = connection, patience
        self.description = self._retrying(lambda: connection.describe(caller))
        self.caller = self.description.caller
        self.layout = from_messages(self.description.tensors)

    def _retrying(self, call: Callable[[], T]) -> T:
        return retrying(call, self.connection.channel, self.patience)

    def config(self) -> dict[str, Any]:
        return dict(json.loads(self.description.config_json))

    def poll(self) -> pb.PollResponse:
        return self._retrying(lambda: self.connection.poll(self.caller))

    def download(self, hash_: str, specs: Sequence[TensorSpec]) -> Arrays:
        nbytes = sum(spec.nbytes for spec in specs)
        return unpack(
            specs, self._retrying(lambda: self.connection.download(self.caller, hash_, nbytes))
        )

    def upload(self, header: pb.UploadHeader, parts: Sequence[memoryview]) -> pb.Receipt:
        return self._retrying(lambda: self.connection.upload(header, frame(parts)))

    def decline(self, number: int, reason: str, layout_mismatch: bool = False) -> None:
        request = pb.DeclineRequest(
            caller=self.caller, round=number, reason=reason[:500], layout_mismatch=layout_mismatch
        )
        self._retrying(lambda: self.connection.decline(request))
