"""Failures of the task's code, which a client's values may have caused."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from fedserve.errors import DeviceError
from fedserve.kernels.base import Vector

Work = Callable[[Vector], Any]

# By name, so that neither CuPy nor torch is imported. torch raises some as plain RuntimeErrors.
_GPU_ERRORS = ("CUDARuntimeError", "CUDADriverError", "CompileException", "OutOfMemoryError")
_GPU_MESSAGES = ("CUDA error", "CUDA driver error", "CUDA out of memory", "cuDNN error")
_MOST_CAUSES = 8


class NotFinite(ArithmeticError):
    def __init__(self) -> None:
        super().__init__("the model's outputs hold NaN or infinity")


@dataclass(frozen=True)
class Fault:
    what: str
    """Which of the task's code it was, in words for the operator."""
    error: BaseException
    work: Work
    """The call that failed, to be tried on other models."""

    def on(self, model: Vector) -> BaseException | None:
        """How the same call fails on `model`, if it does."""
        return outcome_of(self.work, model)[1]


@contextmanager
def device_errors() -> Iterator[None]:
    """A GPU's failure is neither a site's fault nor the task's, whichever error wraps it."""
    try:
        yield
    except DeviceError:
        raise
    except Exception as error:
        cause: BaseException | None = error
        for _ in range(_MOST_CAUSES):
            if isinstance(cause, DeviceError):
                raise DeviceError(str(cause)) from error
            if type(cause).__name__ in _GPU_ERRORS or (
                isinstance(cause, RuntimeError) and str(cause).startswith(_GPU_MESSAGES)
            ):
                first_line = str(cause).strip().partition("\n")[0]
                raise DeviceError(f"the GPU failed: {first_line}") from error
            cause = getattr(cause, "__cause__", None)
        raise


def outcome_of(work: Work, model: Vector) -> tuple[Any, BaseException | None]:
    try:
        with device_errors():
            return work(model), None
    except DeviceError:
        raise
    except (Exception, SystemExit) as error:
        return None, error
