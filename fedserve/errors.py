"""Errors whose message is written for the user: the command line prints them on one line."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class FedserveError(Exception):
    """Base of every error that fedserve raises on purpose."""


class ConfigError(FedserveError, ValueError):
    """A setting or an argument is wrong."""


class DataError(FedserveError):
    """A data set is missing or damaged."""


class CannotInspect(FedserveError):
    """The search for backdoors does not work on this model."""


class DeviceError(FedserveError):
    """A back end is missing, too small or failing."""


class StateError(FedserveError):
    """The state directory is damaged, locked or from another run."""


class DiskError(StateError):
    """The disk is full or failing. It may pass, so a server tries again by itself."""


class TaskError(FedserveError):
    """The task's own code fails, and no site is the cause."""


class NotOnOffer(FedserveError):
    """The round moved on before its model could be fetched."""


class ConnectionFailed(FedserveError):
    """The server cannot be used, and retrying would not help."""


class UpdateRefused(FedserveError):
    """An update was not accepted. `code` is the kind of fault and `reason` the explanation."""

    def __init__(self, reason: str, code: str = "layout") -> None:
        super().__init__(reason)
        self.reason = reason
        self.code = code


class NonFiniteRow(FedserveError, ValueError):
    """A row of an update matrix holds NaN or infinity."""

    def __init__(self, row: int) -> None:
        super().__init__(row)
        self.row = row

    def __str__(self) -> str:
        return f"row {self.row} holds NaN or infinity"


# By name, so that neither CuPy nor PyTorch is imported. PyTorch raises some as plain RuntimeErrors.
_GPU_ERRORS = ("CUDARuntimeError", "CUDADriverError", "CompileException", "OutOfMemoryError")
_GPU_MESSAGES = ("CUDA error", "CUDA driver error", "CUDA out of memory", "cuDNN error")
_MOST_CAUSES = 8


@contextmanager
def device_errors(device: str = "the GPU") -> Iterator[None]:
    """Turns a failure of the card into `DeviceError`, whichever error wraps it."""
    try:
        yield
    except DeviceError:
        raise
    except Exception as error:
        cause: BaseException | None = error
        for _ in range(_MOST_CAUSES):
            if isinstance(cause, DeviceError):
                raise DeviceError(str(cause)) from error
            if cause is not None and _is_gpu_error(cause):
                raise DeviceError(f"{device} failed: {first_line(cause)}") from error
            cause = getattr(cause, "__cause__", None)
        raise


def _is_gpu_error(error: BaseException) -> bool:
    is_plain = isinstance(error, RuntimeError) and str(error).startswith(_GPU_MESSAGES)
    return is_plain or type(error).__name__ in _GPU_ERRORS


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def unknown_choice(kind: str, given: object, choices: Iterable[str]) -> ConfigError:
    """The error for a misspelt name, listing the valid ones."""
    valid = sorted(choices)
    close = get_close_matches(str(given).lower(), valid, n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    return ConfigError(
        f"unknown {kind} {given!r}{hint}; valid choices: {', '.join(valid) or 'none'}"
    )
