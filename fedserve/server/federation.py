"""The Federation service of protos/fedserve/v1/federation.proto."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from fedserve.names import one_line
from fedserve.server.gate import Gate
from fedserve.server.hub import Hub
from fedserve.server.refusals import CallRefused, busy, parse
from fedserve.server.run import Run
from fedserve.server.transfers import Transfers
from fedserve.wire import federation_pb2 as pb
from fedserve.wire.layouts import to_messages
from fedserve.wire.options import MAX_POLL_SECONDS, SERVICE

Handler = Callable[[Any, Any], Awaitable[Any]]


class Federation:
    def __init__(self, hub: Hub, gate: Gate) -> None:
        self._hub, self._gate, self._limits = hub, gate, hub.config.limits
        self._transfers = Transfers(gate, self._limits)

    def handler(self) -> grpc.GenericRpcHandler:
        """Requests arrive as bytes: chunks skip the parser, and garbage gets a proper answer."""
        unary: dict[str, Handler] = {
            "Describe": self._describe,
            "Poll": self._poll,
            "Decline": self._decline,
            "Leave": self._leave,
        }
        methods = {
            name: grpc.unary_unary_rpc_method_handler(self._answering(call), None, _serialize)
            for name, call in unary.items()
        }
        methods["Download"] = grpc.unary_stream_rpc_method_handler(
            self._answering(self._transfers.download)
        )
        methods["Upload"] = grpc.stream_unary_rpc_method_handler(
            self._answering(self._transfers.upload), None, _serialize
        )
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    def _answering(self, call: Handler) -> Handler:
        async def answer(request: Any, context: Any) -> Any:
            try:
                return await call(request, context)
            except CallRefused as refusal:
                status, message, metadata = refusal.status, str(refusal), refusal.metadata
            except TimeoutError:
                status, metadata = grpc.StatusCode.DEADLINE_EXCEEDED, ()
                message = f"the transfer made no progress for {self._limits.stall_seconds:g} s"
            self._hub.refused_calls[status.name.lower()] += 1
            await context.abort(status, message, metadata)

        return answer

    async def _describe(self, message: bytes, context: Any) -> pb.DescribeResponse:
        site = self._gate.admit(context, parse(pb.DescribeRequest, message).caller)
        _, aggregator = site.run.live
        plan = aggregator.plan
        return pb.DescribeResponse(
            caller=pb.Caller(run=site.run.name, client_id=site.client_id),
            tensors=to_messages(plan.layout),
            layout_hash=plan.layout.hash,
            frozen_hash=aggregator.frozen.hash if plan.layout.frozen else "",
            update_dtype=plan.config.transfer,
            config_json=json.dumps(plan.training),
        )

    async def _poll(self, message: bytes, context: Any) -> pb.PollResponse:
        site = self._gate.admit(context, parse(pb.PollRequest, message).caller)
        run, client = site.run, site.client_id
        if self._hub.draining.is_set():
            raise CallRefused(grpc.StatusCode.UNAVAILABLE, "the server is shutting down")
        machine, _ = run.live
        presence, now = machine.presence, time.monotonic()
        if client not in presence:
            presence.expire(now)
            if len(presence) >= self._limits.max_clients and not machine.work_for(client):
                raise busy(f"the run has its limit of {self._limits.max_clients} clients", 10_000)
            run.changed.set()
        presence.seen(client, now)
        if not (run.over or machine.work_for(client)):
            try:
                await run.polls.wait(client, min(MAX_POLL_SECONDS, self._limits.idle_seconds / 3))
            except asyncio.CancelledError:  # its connection broke: do not select it now
                if client not in run.polls:
                    presence.forget(client)
                raise
        return _news(run, client)

    async def _decline(self, message: bytes, context: Any) -> pb.DeclineResponse:
        request = parse(pb.DeclineRequest, message)
        site = self._gate.admit(context, request.caller)
        run, client, reason = site.run, site.client_id, one_line(request.reason)
        machine, _ = run.live
        if machine.drop(
            client, request.round, "refused" if request.layout_mismatch else "declined", reason
        ):
            machine.presence.seen(client, time.monotonic())
            run.changed.set()
            if request.layout_mismatch:
                run.traffic.refusals["layout"] += 1
                run.log.warning("round %d: refused %s: %s", request.round, client, reason)
        return pb.DeclineResponse()

    async def _leave(self, message: bytes, context: Any) -> pb.LeaveResponse:
        request = parse(pb.LeaveRequest, message)
        site = self._gate.admit(context, request.caller)
        run, client, reason = site.run, site.client_id, one_line(request.reason)
        machine, _ = run.live
        if assignment := machine.work_for(client):
            machine.drop(client, assignment.round, "declined", reason or "the client left")
        machine.presence.forget(client)
        run.changed.set()
        if reason:
            run.log.warning("%s left: %s", client, reason)
        return pb.LeaveResponse()


def _news(run: Run, client: str) -> pb.PollResponse:
    machine, aggregator = run.live
    if run.over:
        return pb.PollResponse(finished=pb.Finished(model_hash=aggregator.model.hash))
    if held := machine.work_for(client):
        return pb.PollResponse(
            assignment=pb.Assignment(round=held.round, model_hash=held.model_hash)
        )
    return pb.PollResponse()


def _serialize(message: Any) -> bytes:
    return bytes(message.SerializeToString())
