"""An operator's calls to a running server, each tried once."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, Self

import grpc

from fedserve.client.channel import Channel
from fedserve.errors import ConnectionFailed, FedserveError
from fedserve.history import RoundRecord
from fedserve.wire import operator_pb2 as pb
from fedserve.wire.operator_pb2_grpc import OperatorStub

_PROMPT_SECONDS = 20


class ServerAbsent(ConnectionFailed):
    """Nothing answers at the address."""


class OperatorClient:
    def __init__(self, channel: Channel) -> None:
        self._channel, self._stub = channel, OperatorStub(channel.grpc)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.grpc.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            address, code, details = self._channel.address, error.code(), error.details()
            if code == grpc.StatusCode.INVALID_ARGUMENT:
                raise FedserveError(details) from None
            if fault := self._channel.lasting_fault(error):
                raise ConnectionFailed(f"cannot connect to {address}: {fault}") from None
            if code == grpc.StatusCode.UNAVAILABLE and "failed to connect" in details:
                raise ServerAbsent(f"no server answers at {address}; is it running?") from None
            raise ConnectionFailed(f"the call to {address} failed: {details}") from None

    def _call(self, method: Any, request: Any, timeout: float | None = _PROMPT_SECONDS) -> Any:
        with self._explained():
            return method(request, timeout=timeout, metadata=self._channel.metadata)

    def status(self, run: str = "") -> dict[str, Any]:
        return _decoded(self._call(self._stub.Status, pb.StatusRequest(run=run)))

    def start_run(self, table: Mapping[str, Any]) -> dict[str, Any]:
        """Waits for as long as the task takes to load."""
        request = pb.StartRunRequest(config_json=json.dumps(table))
        return _decoded(self._call(self._stub.StartRun, request, timeout=None))

    def set_state(self, run: str, state: Literal["running", "paused", "stopped"]) -> dict[str, Any]:
        """Waits for any aggregation that is under way."""
        request = pb.SetRunStateRequest(run=run, state=state.upper())
        return _decoded(self._call(self._stub.SetRunState, request, timeout=None))

    def set_settings(self, run: str, settings: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Returns the changes that await the next round."""
        request = pb.SetRunSettingsRequest(run=run, settings_json=json.dumps(settings, default=str))
        reply = self._call(self._stub.SetRunSettings, request, timeout=None)
        return list(json.loads(reply.changes_json))

    def revoke(self, name: str) -> None:
        self._call(self._stub.Revoke, pb.RevokeRequest(name=name))

    def dashboard_link(self) -> str:
        return str(self._call(self._stub.Dashboard, pb.DashboardRequest()).url)

    def history(self, run: str, after: int = 0, last: int | None = None) -> Iterator[RoundRecord]:
        request = pb.HistoryRequest(run=run, after=after, last=last)
        with self._explained():
            for reply in self._stub.History(request, metadata=self._channel.metadata):
                yield RoundRecord.from_dict(json.loads(reply.record_json))


def _decoded(reply: pb.StatusResponse) -> dict[str, Any]:
    return dict(json.loads(reply.status_json))
