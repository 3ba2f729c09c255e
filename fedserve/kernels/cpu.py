"""The CPU back end: SIMD kernels over NumPy arrays."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any
from weakref import ref

import numpy as np
from numpy.typing import NDArray

from fedserve.errors import ConfigError, DeviceError, unknown_choice
from fedserve.kernels.base import Backend, Floats, Indices, Mask, UpdateMatrix, Vector
from fedserve.kernels.cpu_store import CpuRowStore, SpillFile

try:
    import fedserve.kernels._native as _native
except ImportError as error:
    raise DeviceError(
        f"fedserve's compiled kernels are missing ({error}): this install can only run clients. "
        "To aggregate, reinstall fedserve with a C++ compiler and without -Cwheel.cmake=false"
    ) from error

_MEANS_ONE_BY_ONE = 4


@cache
def available_targets() -> list[str]:
    """The SIMD targets that this CPU can run, fastest first."""
    return _native.targets()


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class CpuMatrix(UpdateMatrix):
    backend: CpuBackend

    def __init__(self, backend: CpuBackend, rows: Sequence[Vector]) -> None:
        self._kernels = backend.bind(rows)
        super().__init__(backend, rows)

    def _some_and(self, indices: Indices, vector: Vector) -> CpuMatrix:
        """The given rows and one more."""
        return self.backend.matrix([*(self.rows[index] for index in indices), vector])

    def read(self) -> int:
        """Reads every value once and returns their bitwise OR: the floor under any primitive."""
        return self._kernels.read()

    def matvec(self, vector: Vector) -> Floats:
        return self._kernels.row_products(vector, difference=False)

    def squared_distances_to(self, vector: Vector) -> Floats:
        return self._kernels.row_products(vector, difference=True)

    def mean_around_median(self, keep: int) -> Vector:
        if keep < 1:
            raise ValueError("at least one value must be kept")
        return self._kernels.order_statistics([], keep, None)[0]

    def means_of(self, groups: Mask) -> UpdateMatrix:
        sizes = groups.sum(axis=1, keepdims=True)
        if len(groups) <= _MEANS_ONE_BY_ONE or 2 * sizes.min() <= self.n:
            return super().means_of(groups)
        # Many means share a pass, in float32, with the rows that all of them include as one row.
        common = groups.all(axis=0)
        shared = int(common.sum())
        others = np.flatnonzero(groups.any(axis=0) & ~common)
        matrix = self._some_and(others, self._weighted_sum(np.where(common, 1 / max(1, shared), 0)))
        counts = np.column_stack([groups[:, others], np.full(len(groups), shared)])
        # The median lies among the values of any majority, so differences from it keep their
        # precision however large the rows' common part is.
        means = matrix._kernels.means(counts / sizes, self.median())
        return self.backend.matrix(means) if means else super().means_of(groups)

    def _squared_distances(self) -> Floats:
        return self._kernels.pair_products(difference=True)

    def _gram(self) -> Floats:
        return self._kernels.pair_products(difference=False)

    def _squared_norms(self) -> Floats:
        return self._kernels.row_products(None, difference=False)

    def _weighted_sum(self, weights: Floats) -> Vector:
        return self._kernels.weighted_sum(weights)

    def _sorted_means(
        self,
        ranges: Sequence[tuple[int, int]],
        weights: Floats | None,
        distances: Floats | None = None,
    ) -> tuple[list[Vector], Vector | None]:
        results = self._kernels.order_statistics(ranges, 0, weights, distances)
        return results[: len(ranges)], None if weights is None else results[-1]

    def _sorted_means_beside_distances(
        self, ranges: Sequence[tuple[int, int]], weights: Floats | None
    ) -> tuple[list[Vector], Vector | None]:
        distances = np.empty((self.n, self.n))
        results = self._sorted_means(ranges, weights, distances)
        self.squared_distances = distances
        return results


class CpuBackend(Backend):
    """By default, every core the process may use and the fastest target the CPU can run."""

    name = "cpu"
    xp = np

    def __init__(self, threads: int | None = None, target: str | None = None) -> None:
        if threads is not None and threads < 1:
            raise ConfigError(f"threads must be at least 1, not {threads}")
        targets = available_targets()
        if target is not None and target not in targets:
            raise unknown_choice("SIMD target for this CPU", target, targets)
        self.threads = threads or available_cores()
        self.target = target or targets[0]
        self._spill_files: list[ref[SpillFile]] = []

    def describe(self) -> str:
        return f"cpu: {self.target} kernels, {self.threads} thread{'s' * (self.threads > 1)}"

    def bind(self, rows: Sequence[Vector], **form: Any) -> _native.Matrix:
        files = [spill.location for link in self._spill_files if (spill := link()) is not None]
        return _native.Matrix(rows, self.target, self.threads, files, **form)

    def matrix(self, rows: Sequence[Vector] | Any) -> CpuMatrix:
        return CpuMatrix(self, list(rows))

    def row_store(
        self, rows: int, columns: int, *, memory_budget: int | None, spill_dir: Path
    ) -> CpuRowStore:
        store = CpuRowStore(rows, columns, memory_budget, spill_dir)
        if store.spill is not None:
            self._spill_files.append(ref(store.spill))
        return store

    def first_non_finite(self, vector: Vector) -> int | None:
        return self.bind([vector]).first_non_finite()

    def to_halves(self, vector: Vector, bfloat16: bool) -> NDArray[np.uint16]:
        """The bits of the nearest float16 or bfloat16 values."""
        return _native.to_halves(vector, self.target, bfloat16)

    def from_host(self, array: NDArray[np.float32]) -> Vector:
        return np.asarray(array, np.float32)

    def to_host(self, vector: Vector) -> NDArray[np.float32]:
        return vector

    def to_torch(self, vector: Vector) -> Any:
        import torch

        return torch.from_numpy(vector)

    def from_torch(self, tensor: Any) -> Vector:
        return tensor.detach().numpy()
