"""Calls that end with a gRPC error status."""

from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from fedserve.errors import FedserveError, NotOnOffer
from fedserve.runs.errors import Busy, RunUnavailable, UploadDamaged, UploadReplaced
from fedserve.wire.options import ANSWERED_KEY, RETRY_AFTER_KEY

M = TypeVar("M", bound=Message)

_STATUSES: dict[type[FedserveError], grpc.StatusCode] = {
    Busy: grpc.StatusCode.RESOURCE_EXHAUSTED,
    NotOnOffer: grpc.StatusCode.FAILED_PRECONDITION,
    RunUnavailable: grpc.StatusCode.UNAVAILABLE,
    UploadDamaged: grpc.StatusCode.DATA_LOSS,
    UploadReplaced: grpc.StatusCode.ABORTED,
}


class CallRefused(Exception):
    def __init__(self, status: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.status = status


REFUSALS: tuple[type[Exception], ...] = (CallRefused, *_STATUSES)


def status_of(refusal: Any) -> tuple[grpc.StatusCode, tuple[tuple[str, str], ...]]:
    """The status and the trailing metadata for one of `REFUSALS`."""
    status = refusal.status if isinstance(refusal, CallRefused) else _STATUSES[type(refusal)]
    retry = ((RETRY_AFTER_KEY, str(refusal.retry_ms)),) if isinstance(refusal, Busy) else ()
    return status, ((ANSWERED_KEY, "1"), *retry)


def malformed(message: str) -> CallRefused:
    return CallRefused(grpc.StatusCode.INVALID_ARGUMENT, message)


def parse(kind: type[M], message: bytes | None) -> M:
    try:
        return kind.FromString(message or b"")
    except DecodeError:
        raise malformed(f"the message is not a {kind.__name__}") from None
