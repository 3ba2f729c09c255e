"""Why a run cannot serve a call. The transport decides how to say so."""

from fedserve.errors import FedserveError


class RunUnavailable(FedserveError):
    """For now: the caller should try again."""


class Busy(FedserveError):
    """A limit on load has been reached."""

    def __init__(self, cause: str, retry_ms: int) -> None:
        super().__init__(f"{cause}; retry in {retry_ms} ms")
        self.retry_ms = retry_ms


class UploadDamaged(FedserveError):
    """It arrived short or altered, and may be sent again."""


class UploadReplaced(FedserveError):
    """A newer upload from the same client has taken over its row."""
