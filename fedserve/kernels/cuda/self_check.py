"""Runs a back end beside the CPU's on small inputs, before any update is trusted to it."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from fedserve.errors import DeviceError
from fedserve.kernels.base import Backend, UpdateMatrix
from fedserve.kernels.cpu import CpuBackend

_PRIMITIVES: dict[str, Callable[[Backend, UpdateMatrix], Any]] = {
    "median": lambda on, matrix: on.to_host(matrix.median()),
    "trimmed mean": lambda on, matrix: on.to_host(matrix.trimmed_mean(1)),
    "mean around the median": lambda on, matrix: on.to_host(matrix.mean_around_median(3)),
    "weighted sum": lambda on, matrix: on.to_host(matrix.weighted_sum(np.arange(matrix.n))),
    "distances": lambda _, matrix: matrix.squared_distances,
    "Gram matrix": lambda _, matrix: matrix.gram,
    "norms": lambda _, matrix: matrix.squared_norms,
    "matrix–vector product": lambda _, matrix: matrix.matvec(matrix.rows[0]),
}
_COLUMNS = 1_031


def check_against_cpu(backend: Backend) -> None:
    """Raises `DeviceError`, naming the primitive, if the two disagree."""
    cpu = CpuBackend(threads=1)
    # Positive values: no result is near zero, so one relative tolerance suits them all.
    rows = np.random.default_rng(0).uniform(1, 2, (19, _COLUMNS)).astype(np.float32)
    rows[3] *= 1e30  # takes the float64 path
    for n in (7, 19):  # pairs in registers, and in tiles; odd rows are not aligned
        ours, theirs = backend.matrix(backend.from_host(rows[:n])), cpu.matrix(rows[:n])
        for name, run in _PRIMITIVES.items():
            if not np.allclose(run(backend, ours), run(cpu, theirs), rtol=2e-4, atol=0):
                raise _disagreement(name)
    rows[0, 517] = np.nan
    if backend.first_non_finite(backend.from_host(rows[0])) != 517:
        raise _disagreement("finite check")


def check_element_wise(backend: Backend) -> None:
    """Unlike fedserve's kernels, CuPy's need CUDA's headers, and of the compiler's own release."""
    vector = backend.from_host(np.array([1, -2, 3], dtype=np.float32))
    vector[1:] = backend.xp.abs(vector + vector)[:2]
    if backend.to_host(vector).tolist() != [1, 2, 4] or float(vector.sum()) != 7:
        raise _disagreement("element-wise arithmetic")


def check_for_serving(backend: Backend) -> None:
    """What only a server needs: uploads into rows, and PyTorch on the same card to validate."""
    import torch

    if not torch.cuda.is_available():
        raise DeviceError(
            f"PyTorch {torch.__version__} cannot use CUDA; install a CUDA build of torch that "
            "suits the driver"
        )
    with closing(backend.row_store(1, 3, memory_budget=None, spill_dir=Path())) as store:
        store.write(0, 0, np.array([1, 2, 3], dtype=np.float32).data)
        doubled = backend.from_torch(2 * backend.to_torch(store.row(0)))
        if backend.to_host(doubled).tolist() != [2, 4, 6]:
            raise _disagreement("upload and exchange with PyTorch")
        store.decode(0, slice(0, 3), memoryview(bytes([0, 0x3F, 1, 0xF, 7, *[0] * 29])), 4)
        if backend.to_host(store.row(0)).tolist() != [0.5, -0.5, 3.5]:
            raise _disagreement("decoding of a quantised upload")


def _disagreement(what: str) -> DeviceError:
    return DeviceError(f"the self-check's {what} came out wrong; update the driver and CuPy")
