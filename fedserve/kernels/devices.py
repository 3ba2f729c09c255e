"""Picks the back end: by name for a server, by the input's own device for `aggregate`."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from fedserve.errors import DeviceError, StateError, device_errors
from fedserve.kernels.base import Backend
from fedserve.names import error_line, parse_device

log = logging.getLogger("fedserve")

T = TypeVar("T")


def choose_backend(device: str = "auto", threads: int | None = None) -> Backend:
    """The back end for `device`. A GPU is used only after it has passed its self-check."""
    kind, index = parse_device(device)
    backend = _cpu(threads)
    why = f'device = "{device}"'
    if kind != "cpu":
        from fedserve.kernels.cuda import first_working_backend

        try:
            backend = first_working_backend(index)
            why += ", and it passed its self-check"
        except DeviceError as error:
            if kind == "cuda":
                raise DeviceError(f'{why}: {error}; or set device = "cpu"') from error
            why += f", and no GPU is usable: {error}"
    log.info("Computing on %s (%s)", backend.describe(), why)
    return backend


class DeviceChoice:
    """Under "auto", gives a GPU up for the CPU once work has failed on it.

    A card fails in too many ways to tell them from a task's faults, which the CPU then shows again.
    """

    def __init__(self, device: str = "auto", threads: int | None = None) -> None:
        self._device, self._threads = device, threads
        self._may_give_up = self._has_given_up = False

    def attempt(self, work: Callable[[Backend], T]) -> T:
        """`work` must be safe to do again after a failure."""
        if not self._has_given_up:
            backend = choose_backend(self._device, self._threads)
            is_auto = parse_device(self._device)[0] == "auto"
            self._may_give_up = is_auto and not backend.is_host
            try:
                with device_errors():
                    return work(backend)
            except Exception as error:
                if not self.gives_up_gpu(error):
                    raise
        return work(_cpu(self._threads))

    def reconsider(self) -> None:
        """The next attempt may use a GPU again."""
        self._has_given_up = False

    def gives_up_gpu(self, error: Exception) -> bool:
        """Whether work that has failed like this should be attempted again, now on the CPU."""
        if not self._may_give_up or isinstance(error, StateError):
            return False
        self._may_give_up, self._has_given_up = False, True
        log.warning(
            'Computing on %s from now on (device = "auto", and this failed on the GPU: %s)',
            *(_cpu(self._threads).describe(), error_line(error)),
        )
        return True


def is_on_gpu(array: Any) -> bool:
    """Whether this is a CUDA tensor or a CuPy array. Imports neither library."""
    cupy_array = getattr(sys.modules.get("cupy"), "ndarray", ())
    return _is_cuda_tensor(array) or isinstance(array, cupy_array)


def backend_for(array: Any, threads: int | None = None, wide: bool = False) -> tuple[Backend, Any]:
    """The back end that owns `array`'s memory, and the array as that back end reads it.

    A CUDA tensor or CuPy array comes back as a float32 CuPy array with contiguous rows, on the
    same card and copied only if its type or strides require it; if `wide`, as one of any type.
    Anything else comes back as it is.
    """
    if not is_on_gpu(array):
        return _cpu(threads), array
    from fedserve.kernels.cuda import checked_backend

    backend = checked_backend(array.device.index if _is_cuda_tensor(array) else array.device.id)
    if _is_cuda_tensor(array):
        array = backend.from_torch(array.double() if wide else array.float())
    return backend, array if wide else backend.adopt(array)


def on_device_of(array: Any) -> AbstractContextManager[object]:
    """Makes a GPU array's card current, and gives the caller's own choice back afterwards."""
    if _is_cuda_tensor(array):
        import torch

        return torch.cuda.device(array.device)
    return array.device if is_on_gpu(array) else nullcontext()


def _is_cuda_tensor(array: Any) -> bool:
    return getattr(array, "is_cuda", False) is True


def _cpu(threads: int | None) -> Backend:
    from fedserve.kernels.cpu import CpuBackend

    return CpuBackend(threads=threads)
