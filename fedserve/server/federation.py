"""The Federation service of protos/fedserve/v1/federation.proto."""

import asyncio
import json
import random
import time
from typing import Any

import grpc

from fedserve.names import one_line
from fedserve.server.calls import Calls
from fedserve.server.gate import Gate
from fedserve.server.hub import Hub
from fedserve.server.logs import Throttle
from fedserve.server.refusals import CallRefused, busy, parse
from fedserve.server.run import Run
from fedserve.server.transfers import Transfers
from fedserve.wire import federation_pb2 as pb
from fedserve.wire.layouts import to_messages
from fedserve.wire.options import MAX_POLL_SECONDS, SERVICE

_jitter = random.Random()  # not the global generator, which a task may have seeded


class Federation:
    def __init__(self, hub: Hub, gate: Gate) -> None:
        self._hub, self._gate, self._limits = hub, gate, hub.config.limits
        self._transfers = Transfers(gate, self._limits)
        self._farewells = Throttle()

    def handler(self) -> grpc.GenericRpcHandler:
        calls = Calls(self._hub, self._gate, "site")
        methods = {
            "Describe": calls.unary(self._describe),
            "Poll": calls.unary(self._poll),
            "Decline": calls.unary(self._decline),
            "Leave": calls.unary(self._leave),
            "Download": calls.sending(self._transfers.download),
            "Upload": calls.receiving(self._transfers.upload),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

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
            declared_order=plan.declared_order,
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
            # Clients that came together must not all come back together, again and again.
            seconds = min(MAX_POLL_SECONDS, self._limits.idle_seconds / 3) * _jitter.uniform(0.6, 1)
            try:
                await run.polls.wait(client, seconds)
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
        if reason and self._farewells.allows():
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
