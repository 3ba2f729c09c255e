"""Each CPU kernel beside one read of the matrix, NumPy, PyTorch and SciPy."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from scipy.spatial.distance import pdist, squareform
from scipy.stats import trim_mean

from bench.cpu import CpuSuite
from bench.harness import Form, Reference
from bench.jobs import attackers, distances_from_gram, kernel_jobs, middle_mean
from bench.results import Measurement, Setting, Target, fastest
from bench.suite import ahead_of_peers, near_floor
from fedserve.kernels.cpu import CpuBackend, available_cores

# Bounds by case and n.
_SORT_READS = {10: 1.5, 32: 1.5}
_SORT_SPEEDUPS = {10: 15, 32: 10, 100: 8, 1000: 2}
READS = {"median": _SORT_READS, "trimmed-mean": _SORT_READS, "candidates": {10: 3.5}}
SPEEDUPS = {
    "median": _SORT_SPEEDUPS,
    "trimmed-mean": _SORT_SPEEDUPS,
    "distances": {10: 2, 32: 1, 100: 1},
}
SCALING_CASES, SCALING_ROWS, SCALING = ("median", "trimmed-mean", "distances"), 100, 1.7
EXTRA_MEGABYTES = 16


def _numpy(name: str, run: Callable[[Any], Any]) -> Form:
    return Form(name, "peer", run)


def _torch(name: str, run: Callable[[Any], Any], reference: Reference | None = None) -> Form:
    return Form(name, "peer", run, torch.from_numpy, reference)


def _sorted_in_blocks(rows: Any, trim: int) -> Any:
    """NumPy at its best: contiguous sorts of blocks that stay in the cache."""
    out = np.empty(rows.shape[1], rows.dtype)
    width = max(2**17 // len(rows), 16)
    for start in range(0, len(out), width):
        block = rows[:, start : start + width].T.copy()
        block.sort()
        out[start : start + width] = middle_mean(block.T, trim)
    return out


def _sorts(trim: Callable[[Any], int]) -> list[Form]:
    return [
        _numpy("np.sort", lambda x: middle_mean(np.sort(x, axis=0), trim(x))),
        _numpy("np.sort in blocks", lambda x: _sorted_in_blocks(x, trim(x))),
        _torch("torch.sort", lambda x: middle_mean(x.sort(dim=0).values, trim(x))),
    ]


def _median_trim(rows: Any) -> int:
    return (len(rows) - 1) // 2


PEERS = {
    "mean": [
        _numpy("np.mean", lambda x: x.mean(axis=0)),
        _numpy("NumPy w @ X", lambda x: np.full(len(x), 1 / len(x), np.float32) @ x),
        _torch("torch.mean", lambda x: x.mean(dim=0)),
    ],
    "median": [
        *_sorts(_median_trim),
        _numpy("np.median", lambda x: np.median(x, axis=0)),
        _torch(
            "torch.median (lower middle)",
            lambda x: x.median(dim=0).values,
            lambda x: np.sort(x, axis=0)[_median_trim(x)],
        ),
    ],
    "trimmed-mean": [
        *_sorts(attackers),
        _numpy("scipy trim_mean", lambda x: trim_mean(x, (attackers(x) + 0.25) / len(x))),
    ],
    "distances": [
        _numpy("NumPy X @ X.T", lambda x: distances_from_gram(x @ x.T)),
        _torch("torch X @ X.T", lambda x: distances_from_gram(x @ x.T)),
        _numpy("scipy pdist", lambda x: squareform(pdist(x, "sqeuclidean"))),
    ],
    "gram": [
        _numpy("NumPy X @ X.T", lambda x: x @ x.T),
        _torch("torch X @ X.T", lambda x: x @ x.T),
    ],
    "matvec": [
        _numpy("NumPy X @ v", lambda x: x @ x[0]),
        _torch("torch X @ v", lambda x: x @ x[0]),
    ],
    "candidates": [],
}


class KernelSuite(CpuSuite):
    name = "kernels"
    packages = ("torch", "scipy")

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.jobs = kernel_jobs(self.backend, threads)

    def rivals(self, setting: Setting) -> list[Form]:
        forms = [self.floor, *PEERS[setting.case]]
        scales = setting.case in SCALING_CASES and setting.n == SCALING_ROWS
        if scales and self.threads == 1 and available_cores() > 1:
            run = kernel_jobs(CpuBackend(2), 2)[setting.case].run
            forms.insert(0, Form("fedserve, 2 threads", "variant", run))
        return forms

    def targets(self, setting: Setting, group: Sequence[Measurement]) -> Iterator[Target]:
        yield from near_floor(group, READS.get(setting.case, {}).get(setting.n))
        yield from ahead_of_peers(group, SPEEDUPS.get(setting.case, {}).get(setting.n))
        one, two = fastest(group, "fedserve"), fastest(group, "variant")
        if one and two:
            name = f"{setting.case}, n = {setting.n}: two threads against one"
            yield Target(name, one.median / two.median, "at least", SCALING)

    def overall_targets(self, measurements: Sequence[Measurement]) -> Iterator[Target]:
        rises = [each.extra_bytes for each in measurements if each.role == "fedserve"]
        known = [rise for rise in rises if rise is not None]
        if known:
            name = "every kernel at every n: memory beyond its result"
            yield Target(name, max(known) / 1e6, "at most", EXTRA_MEGABYTES, " MB")
