"""Calls that end with a gRPC error status."""

from typing import TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from fedserve.wire.options import RETRY_AFTER_KEY

M = TypeVar("M", bound=Message)


class CallRefused(Exception):
    def __init__(self, status: grpc.StatusCode, message: str, retry_ms: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.metadata = () if retry_ms is None else ((RETRY_AFTER_KEY, str(retry_ms)),)


def busy(cause: str, retry_ms: int) -> CallRefused:
    return CallRefused(
        grpc.StatusCode.RESOURCE_EXHAUSTED, f"{cause}; retry in {retry_ms} ms", retry_ms
    )


def malformed(message: str) -> CallRefused:
    return CallRefused(grpc.StatusCode.INVALID_ARGUMENT, message)


def parse(kind: type[M], message: bytes | None) -> M:
    try:
        return kind.FromString(message or b"")
    except DecodeError:
        raise malformed(f"the message is not a {kind.__name__}") from None
