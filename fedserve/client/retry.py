"""Which failures a client rides out, and for how long."""

import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

import grpc

from fedserve.client.channel import Channel
from fedserve.client.connection import DamagedDownload
from fedserve.errors import ConnectionFailed, FedserveError
from fedserve.wire.options import RETRY_AFTER_KEY

log = logging.getLogger("fedserve")
T = TypeVar("T")

_Code = grpc.StatusCode
_HOPELESS = {
    _Code.INVALID_ARGUMENT,
    _Code.NOT_FOUND,
    _Code.PERMISSION_DENIED,
    _Code.UNAUTHENTICATED,
    _Code.UNIMPLEMENTED,
}
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_jitter = random.Random()  # not the global generator, which the user's training may rely on


class NotOnOffer(FedserveError):
    """The round moved on before its model could be fetched."""


def retrying(call: Callable[[], T], channel: Channel, patience_seconds: float | None) -> T:
    address = channel.address
    pause, failing_since = _FIRST_PAUSE, None
    while True:
        asked_pause = 0.0
        try:
            return call()
        except DamagedDownload as error:
            cause = str(error)
        except grpc.RpcError as error:
            cause = error.details()
            if error.code() == _Code.FAILED_PRECONDITION:
                raise NotOnOffer(cause) from None
            if error.code() in _HOPELESS:
                raise ConnectionFailed(f"{address} refused the call: {cause}") from None
            if fault := channel.lasting_fault(error):
                raise ConnectionFailed(f"cannot connect to {address}: {fault}") from None
            asked_pause = int(dict(error.trailing_metadata() or ()).get(RETRY_AFTER_KEY, 0)) / 1000
        if failing_since is None:
            failing_since = time.monotonic()
            report = log.info if asked_pause else log.warning
            report("waiting for the server at %s (%s)", address, cause)
        if patience_seconds is not None and time.monotonic() - failing_since >= patience_seconds:
            raise ConnectionFailed(f"gave up on {address} after {patience_seconds:g} s: {cause}")
        time.sleep(max(pause, asked_pause) * _jitter.uniform(1, 1.5))
        pause = min(2 * pause, _LONGEST_PAUSE)
