"""The Federation service of protos/fedserve/v1/federation.proto."""

import logging
from typing import Any

import grpc

from fedserve.config import Limits
from fedserve.names import one_line
from fedserve.server.monitor.logs import Throttle
from fedserve.server.rpc.authentication import Authenticator
from fedserve.server.rpc.calls import Calls
from fedserve.server.rpc.refusals import parse
from fedserve.server.rpc.transfers import Transfers
from fedserve.site_metrics import Evaluation, within_limits
from fedserve.wire import federation_pb2 as pb
from fedserve.wire.options import SERVICE

log = logging.getLogger("fedserve")


class Federation:
    def __init__(self, authenticator: Authenticator, limits: Limits, exits_when_done: bool) -> None:
        self._admit, self._exits_when_done = authenticator.admit, exits_when_done
        self._transfers = Transfers(authenticator, limits)
        self._farewells, self._max_examples = Throttle(), limits.max_examples

    def handler(self, calls: Calls) -> grpc.GenericRpcHandler:
        methods = {
            "Describe": calls.unary(self._describe),
            "Poll": calls.unary(self._poll),
            "Report": calls.unary(self._report),
            "Decline": calls.unary(self._decline),
            "Leave": calls.unary(self._leave),
            "Download": calls.sending(self._transfers.download),
            "Upload": calls.receiving(self._transfers.upload),
            "Send": calls.exchanging(self._transfers.send),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    async def _describe(self, message: bytes, context: Any) -> pb.DescribeResponse:
        site = self._admit(context, parse(pb.DescribeRequest, message).caller)
        description = site.run.describe(site.client_id)
        if self._exits_when_done:
            description.exit_after_seconds = site.run.longest_farewell
        return description

    async def _poll(self, message: bytes, context: Any) -> pb.PollResponse:
        request = parse(pb.PollRequest, message)
        site = self._admit(context, request.caller)
        news = await site.run.poll(site.client_id, request.evaluates)
        if self._exits_when_done:
            news.exit_after_seconds = site.run.longest_farewell
        return news

    async def _report(self, message: bytes, context: Any) -> pb.ReportResponse:
        request = parse(pb.ReportRequest, message)
        site = self._admit(context, request.caller)
        examples = request.num_examples if 0 < request.num_examples <= self._max_examples else None
        if metrics := within_limits(request.metrics):
            await site.run.report(site.client_id, request.model_hash, Evaluation(metrics, examples))
        return pb.ReportResponse()

    async def _decline(self, message: bytes, context: Any) -> pb.DeclineResponse:
        request = parse(pb.DeclineRequest, message)
        site, reason = self._admit(context, request.caller), one_line(request.reason)
        await site.run.decline(site.client_id, request.round, reason, request.layout_mismatch)
        return pb.DeclineResponse()

    async def _leave(self, message: bytes, context: Any) -> pb.LeaveResponse:
        request = parse(pb.LeaveRequest, message)
        site, reason = self._admit(context, request.caller), one_line(request.reason)
        status: Any = "failed" if request.failed else "declined"
        if not await site.run.leave(site.client_id, status, reason, request.kept_round):
            return pb.LeaveResponse(send_again=True)
        if reason and self._farewells.allows():
            log.warning("%s left: %s", site.client_id, reason, extra={"run": site.run.name})
        return pb.LeaveResponse()
