"""What every call goes through: its token is checked first, and a refusal becomes a status."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import grpc

from fedserve.access.members import Member, Role
from fedserve.config import Limits
from fedserve.server.monitor.logs import Throttle
from fedserve.server.rpc.authentication import Authenticator
from fedserve.server.rpc.refusals import REFUSALS, CallRefused, status_of

log = logging.getLogger("fedserve")

Handler = Callable[[Any, Any], Awaitable[Any]]
_Code = grpc.StatusCode


def _is_no_hang_up(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


# gRPC logs a traceback if a peer hangs up just before its reply, where no handler can catch it.
logging.getLogger("grpc._cython.cygrpc").addFilter(_is_no_hang_up)


class Calls:
    """Requests arrive as bytes: chunks skip the parser, and garbage gets a proper answer."""

    def __init__(
        self, authenticator: Authenticator, role: Role, limits: Limits, refused: Counter[str]
    ) -> None:
        """`refused` counts the refused calls, by status."""
        self._authenticator, self._role = authenticator, role
        self._limits, self._refused = limits, refused
        self._warnings = Throttle()

    def unary(self, call: Handler) -> grpc.RpcMethodHandler:
        return grpc.unary_unary_rpc_method_handler(self._answering(call), None, _serialize)

    def sending(self, call: Handler) -> grpc.RpcMethodHandler:
        """`call` writes messages that it has serialised itself."""
        return grpc.unary_stream_rpc_method_handler(self._answering(call))

    def receiving(self, call: Handler) -> grpc.RpcMethodHandler:
        return grpc.stream_unary_rpc_method_handler(self._answering(call), None, _serialize)

    def exchanging(self, call: Handler) -> grpc.RpcMethodHandler:
        return grpc.stream_stream_rpc_method_handler(self._answering(call), None, _serialize)

    def _answering(self, call: Handler) -> Handler:
        async def answer(request: Any, context: Any) -> Any:
            try:
                return await self._guarded(call, request, context)
            except REFUSALS as refusal:
                message, (status, metadata) = str(refusal), status_of(refusal)
            except grpc.aio.InternalError:  # the peer hung up
                status, message, metadata = _Code.CANCELLED, "the call was cancelled", ()
            self._refused[status.name.lower()] += 1
            if (
                status in (_Code.UNAUTHENTICATED, _Code.PERMISSION_DENIED)
                and self._warnings.allows()
            ):
                log.warning("refused a call from %s: %s", context.peer(), message)
            with suppress(grpc.aio.InternalError):
                await context.abort(status, message, metadata)

        return answer

    async def _guarded(self, call: Handler, request: Any, context: Any) -> Any:
        member = self._caller(context)
        try:
            async with asyncio.timeout(None) as cut:
                with self._authenticator.watching(member, cut):
                    return await call(request, context)
        except REFUSALS:
            if cut.when() is None:  # else it only noticed that its assignment was taken away
                raise
        except TimeoutError:
            if not cut.expired():
                seconds = self._limits.stall_seconds
                message = f"the transfer made no progress for {seconds:g} s"
                raise CallRefused(_Code.DEADLINE_EXCEEDED, message) from None
        self._caller(context)  # says why, if the caller is now shut out altogether
        raise CallRefused(_Code.UNAVAILABLE, "the caller's enrolment changed; call again")

    def _caller(self, context: Any) -> Member | None:
        member = self._authenticator.identify(context)
        if member is None and self._role == "operator":
            raise CallRefused(_Code.UNAUTHENTICATED, "this call needs an operator's credentials")
        if member and member.role != self._role:
            message = f"this call is for {self._role}s, and {member.name} is not one"
            raise CallRefused(_Code.PERMISSION_DENIED, message)
        return member


def _serialize(message: Any) -> bytes:
    return bytes(message.SerializeToString())
