"""Failures of the task's code, which a client's values may have caused."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fedserve.errors import DeviceError, device_errors
from fedserve.kernels.base import Vector

Work = Callable[[Vector], Any]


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


def outcome_of(work: Work, model: Vector) -> tuple[Any, BaseException | None]:
    try:
        with device_errors():
            return work(model), None
    except DeviceError:
        raise
    except (Exception, SystemExit) as error:
        return None, error
