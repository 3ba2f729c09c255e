"""Finds a GPU that works. CuPy is imported only when one is asked for."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedserve.errors import DeviceError, first_line

if TYPE_CHECKING:
    from fedserve.kernels.cuda.backend import CudaBackend

_INSTALL = 'pip install ".[cuda12]" or ".[cuda13]" in the source folder, for the CUDA of torch'


def load_cupy() -> Any:
    if caches := os.environ.get("XDG_CACHE_HOME"):  # which CuPy does not read
        os.environ.setdefault("CUPY_CACHE_DIR", str(Path(caches, "cupy")))
    try:
        import cupy
    except Exception as error:
        if isinstance(error, ImportError) and error.name == "cupy":
            raise DeviceError(f"CuPy is not installed; {_INSTALL}") from error
        # It makes the folder for its compiled kernels on import.
        is_folder = isinstance(error, OSError) and error.filename
        fix = "set CUPY_CACHE_DIR to a folder that can be written" if is_folder else _INSTALL
        raise DeviceError(f"CuPy cannot be imported ({first_line(error)}); {fix}") from error
    return cupy


def card_count() -> int:
    """At least one, or `DeviceError`."""
    runtime = load_cupy().cuda.runtime
    with _reported("CUDA finds no GPU", "check the driver (`nvidia-smi`) and CUDA_VISIBLE_DEVICES"):
        count = int(runtime.getDeviceCount())
        if count == 0:
            raise RuntimeError("none is visible")
    return count


@cache
def checked_backend(index: int) -> CudaBackend:
    """The back end of one card, once it has agreed with the CPU's."""
    count = card_count()
    if index >= count:
        found = ", ".join(f"cuda:{card}" for card in range(count))
        raise DeviceError(f"there is no cuda:{index}; choose from {found}")
    from fedserve.kernels.cuda.backend import CudaBackend
    from fedserve.kernels.cuda.self_check import check_against_cpu

    backend = CudaBackend(load_cupy(), index)
    with _reported(f"cuda:{index} failed its self-check", f"check the driver, and {_INSTALL}"):
        check_against_cpu(backend)
    return backend


def first_working_backend(index: int | None) -> CudaBackend:
    """For a server: the given card or else the first one, that PyTorch can use as well."""
    problems = []
    for card in range(card_count()) if index is None else [index]:
        try:
            backend = checked_backend(card)
            from fedserve.kernels.cuda.room import let_cupy_reclaim_from_torch
            from fedserve.kernels.cuda.self_check import check_element_wise, check_for_serving

            with _reported(f"cuda:{card} cannot run CuPy's own kernels", _INSTALL):
                check_element_wise(backend)
            with _reported(f"cuda:{card} cannot serve", "install a torch built for this card"):
                check_for_serving(backend)
                let_cupy_reclaim_from_torch(backend.xp)
            return backend
        except DeviceError as error:
            problems.append(str(error))
    raise DeviceError("; ".join(dict.fromkeys(problems)))


@contextmanager
def _reported(problem: str, fix: str) -> Iterator[None]:
    """A broken installation fails in many ways: a missing library, an old driver, an old card."""
    try:
        yield
    except DeviceError as error:
        if error.__cause__ is None:
            raise DeviceError(f"{problem}: {error}") from error
        raise DeviceError(f"{problem} ({error}); {fix}") from error
    except Exception as error:
        raise DeviceError(f"{problem} ({first_line(error)}); {fix}") from error
