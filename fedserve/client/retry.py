"""Which failures a client rides out, and for how long."""

import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

import grpc

from fedserve.client.channel import Channel
from fedserve.client.progress import Progress
from fedserve.errors import ConnectionFailed, FedserveError, NotOnOffer
from fedserve.wire.options import ANSWERED_KEY, RETRY_AFTER_KEY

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
_RESTART_SECONDS = 30  # a server that is only restarting is back by then
_jitter = random.Random()  # not the global generator, which the user's training may rely on


class DamagedTransfer(FedserveError):
    pass


class Retrier:
    """Waits for `patience_seconds`; by default, until the server may have gone for good."""

    def __init__(
        self, channel: Channel, patience_seconds: float | None, quiet: bool = False
    ) -> None:
        self._channel, self._patience, self._quiet = channel, patience_seconds, quiet
        self.exit_after_seconds = 0.0
        """If above 0, the server may have exited once it has not been reached for this long."""
        self._last_reached = time.monotonic()

    def __call__(self, call: Callable[[], T], progress: Progress | None = None) -> T:
        """A try that brings a transfer further than any before counts as reaching the server."""
        address = self._channel.address
        pause, failing_since, furthest = _FIRST_PAUSE, None, 0
        while True:
            try:
                result = call()
                self._last_reached = time.monotonic()
                return result
            except DamagedTransfer as error:
                cause, asked_pause = str(error), 0.0
            except grpc.RpcError as error:
                cause, asked_pause = error.details(), self._asked_pause(error)
            if progress and progress.furthest > furthest:
                progress.hide()
                pause, failing_since, furthest = _FIRST_PAUSE, None, progress.furthest
                self._last_reached = time.monotonic()
            if failing_since is None:
                failing_since = time.monotonic()
                report = log.info if asked_pause or self._quiet else log.warning
                report("waiting for the server at %s (%s)", address, cause)
            self._check_patience(time.monotonic() - failing_since, cause)
            self._channel.pause(max(pause, asked_pause) * _jitter.uniform(1, 1.5), cause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _asked_pause(self, error: grpc.RpcError) -> float:
        """Raises instead, if waiting would not help."""
        address, metadata = self._channel.address, dict(error.trailing_metadata() or ())
        if ANSWERED_KEY in metadata:
            self._last_reached = time.monotonic()
        if error.code() == _Code.FAILED_PRECONDITION:
            raise NotOnOffer(error.details()) from None
        if error.code() in _HOPELESS:
            raise ConnectionFailed(f"{address} refused the call: {error.details()}") from None
        if fault := self._channel.lasting_fault(error):
            raise ConnectionFailed(f"cannot connect to {address}: {fault}") from None
        return int(metadata.get(RETRY_AFTER_KEY, 0)) / 1000

    def _check_patience(self, failing_for: float, cause: str) -> None:
        address, silence = self._channel.address, time.monotonic() - self._last_reached
        if self._patience is not None:
            if failing_for >= self._patience:
                raise ConnectionFailed(f"gave up on {address} after {self._patience:g} s: {cause}")
        elif 0 < self.exit_after_seconds < silence and failing_for >= _RESTART_SECONDS:
            raise ConnectionFailed(
                f"{address} has not been reached for {silence:.0f} s, and has probably finished "
                f"its run and exited; ask its operator for the final model ({cause})"
            )
