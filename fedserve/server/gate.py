"""Decides who a caller is, and which run it may use."""

from dataclasses import dataclass
from typing import Any

import grpc

from fedserve.errors import ConfigError
from fedserve.names import check_name
from fedserve.server.hub import Hub
from fedserve.server.refusals import CallRefused, malformed
from fedserve.server.run import Run
from fedserve.wire.federation_pb2 import Caller


@dataclass(frozen=True)
class Site:
    run: Run
    client_id: str
    enrolled_examples: int | None


class Gate:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub

    def admit(self, context: Any, caller: Caller) -> Site:
        try:
            client_id = check_name("client id", caller.client_id)
        except ConfigError as error:
            raise malformed(str(error)) from None
        runs = self._hub.runs
        if not runs:
            raise CallRefused(grpc.StatusCode.UNAVAILABLE, "the server has no run yet")
        if not caller.run and len(runs) > 1:
            raise malformed(f"name one of the server's runs: {', '.join(sorted(runs))}")
        try:
            run = self._hub.find(caller.run or next(iter(runs)))
        except ConfigError as error:
            raise CallRefused(grpc.StatusCode.NOT_FOUND, str(error)) from None
        return Site(run, client_id, (run.embedding.roster or {}).get(client_id))
