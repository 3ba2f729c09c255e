"""The Operator service of protos/fedserve/v1/operator.proto."""

import asyncio
import json
import logging
from itertools import islice
from typing import Any

import grpc

from fedserve.access.enrolment import revoke
from fedserve.config import RunConfig
from fedserve.errors import ConfigError, FedserveError
from fedserve.names import error_line, one_line
from fedserve.runs.host import RunHost
from fedserve.runs.loading import Wish
from fedserve.runs.run import Run
from fedserve.server.monitor.status import ServerStatus, status_json
from fedserve.server.rpc.authentication import Authenticator
from fedserve.server.rpc.calls import Calls, Handler
from fedserve.server.rpc.refusals import CallRefused, malformed, parse
from fedserve.store.reader import RunReader
from fedserve.wire import operator_pb2 as pb

log = logging.getLogger("fedserve")

SERVICE = pb.DESCRIPTOR.services_by_name["Operator"].full_name
_RECORDS_PER_READ = 16
_STATES: dict[int, Wish] = {
    pb.SetRunStateRequest.RUNNING: "running",
    pb.SetRunStateRequest.PAUSED: "paused",
    pb.SetRunStateRequest.STOPPED: "stopped",
}


class Operator:
    def __init__(self, host: RunHost, authenticator: Authenticator, server: ServerStatus) -> None:
        self._host, self._authenticator, self._server = host, authenticator, server

    def add_to(self, server: grpc.aio.Server, calls: Calls) -> None:
        methods = {
            "Status": calls.unary(_explaining(self._status)),
            "StartRun": calls.unary(_whole(_explaining(self._start_run))),
            "SetRunState": calls.unary(_whole(_explaining(self._set_run_state))),
            "SetRunSettings": calls.unary(_whole(_explaining(self._set_run_settings))),
            "Revoke": calls.unary(_whole(_explaining(self._revoke))),
            "Dashboard": calls.unary(_explaining(self._dashboard)),
            "History": calls.sending(_explaining(self._history)),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])
        # Newer releases of gRPC give a registered method a queue of its own, so that it does not
        # wait behind a thousand uploads. Each such method slows the accepting of all calls.
        server.add_registered_method_handlers(SERVICE, {"Status": methods["Status"]})

    def _report(self, runs: list[Run]) -> pb.StatusResponse:
        return pb.StatusResponse(status_json=status_json(self._server, runs))

    def _note(self, context: Any, action: str, run: str | None = None) -> str:
        """Returns the operator's name."""
        member = self._authenticator.identify(context)
        assert member
        log.info("%s asks to %s", member.name, action, extra={"run": run})
        return member.name

    async def _status(self, message: bytes, _: Any) -> pb.StatusResponse:
        name = parse(pb.StatusRequest, message).run
        return self._report([self._host.find(name)] if name else list(self._host.runs.values()))

    async def _start_run(self, message: bytes, context: Any) -> pb.StatusResponse:
        table = _decoded("config_json", parse(pb.StartRunRequest, message).config_json)
        config = RunConfig.parse(table, "run")
        self._note(context, "start the run", config.name)
        return self._report([await self._host.start_for_operator(config)])

    async def _set_run_state(self, message: bytes, context: Any) -> pb.StatusResponse:
        request = parse(pb.SetRunStateRequest, message)
        if request.state not in _STATES:
            raise ConfigError("the state must be RUNNING, PAUSED or STOPPED")
        run = self._host.find(request.run)
        self._note(context, f"set the run to {_STATES[request.state]}", run.name)
        await run.set_state(_STATES[request.state])
        return self._report([run])

    async def _set_run_settings(self, message: bytes, context: Any) -> pb.SetRunSettingsResponse:
        request = parse(pb.SetRunSettingsRequest, message)
        settings, run = (
            _decoded("settings_json", request.settings_json),
            self._host.find(request.run),
        )
        if not isinstance(settings, dict):
            raise ConfigError("settings_json must be an object")
        operator = self._note(context, f"set {one_line(', '.join(settings))}", run.name)
        changes = await run.steer(settings, operator)
        return pb.SetRunSettingsResponse(changes_json=json.dumps(changes, default=vars))

    async def _revoke(self, message: bytes, context: Any) -> pb.RevokeResponse:
        name = parse(pb.RevokeRequest, message).name
        self._note(context, f"revoke {one_line(name, 128)}")
        await asyncio.to_thread(revoke, self._host.config.state_dir, name)
        self._authenticator.refresh()
        return pb.RevokeResponse()

    async def _dashboard(self, _: bytes, context: Any) -> pb.DashboardResponse:
        if not self._server.http:
            raise ConfigError("the server has no dashboard, as its config says http = false")
        member = self._authenticator.identify(context)
        assert member
        token = self._authenticator.dashboard_pass(member)
        return pb.DashboardResponse(url=f"{self._server.http}/#pass={token}")

    async def _history(self, message: bytes, context: Any) -> None:
        request = parse(pb.HistoryRequest, message)
        folder, after, last = self._host.find(request.run).folder, request.after, request.last

        def read_next() -> list[tuple[int, str]]:
            """No read stays open while a slow operator is awaited: it would pin SQLite's log."""
            with RunReader(folder) as stored:
                records = islice(stored.history(after, last or None), _RECORDS_PER_READ)
                return [(record.number, record.to_json()) for record in records]

        while batch := await asyncio.to_thread(read_next):
            after, last = batch[-1][0], 0
            for _, text in batch:
                await context.write(pb.HistoryResponse(record_json=text).SerializeToString())


def _decoded(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ConfigError(f"{name} is not valid JSON") from None


def _explaining(call: Handler) -> Handler:
    async def explained(message: bytes, context: Any) -> Any:
        try:
            return await call(message, context)
        except (CallRefused, grpc.aio.InternalError):
            raise
        except (FedserveError, OSError) as error:
            raise malformed(one_line(str(error), 1000)) from None
        except Exception as error:  # a task's own code can raise anything
            log.exception("an operator's request failed")
            raise malformed(error_line(error)) from None

    return explained


def _whole(call: Handler) -> Handler:
    """An operator's Ctrl-C or lost connection must not leave a change half made."""
    return lambda message, context: asyncio.shield(call(message, context))
