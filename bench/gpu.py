"""Each CUDA kernel beside a copy on the card, PyTorch and CuPy. Needs only those and NumPy.

`python -m bench.gpu OUT.json` runs the sizes at which the targets are stated.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray

from bench.gpu_command import errors_on_one_line, parser_of, with_matrix_size
from bench.harness import Device, Effort, Form, Reference
from bench.jobs import attackers, distances_from_gram, kernel_jobs, middle_mean
from bench.results import Measurement, Report, Setting, Target, by_setting, fastest
from bench.suite import Suite, ahead_of_peers
from fedserve.kernels.base import Backend
from fedserve.kernels.cuda.backend import CudaBackend
from fedserve.kernels.devices import choose_backend

TARGET_SIZES = (10, 32, 100)
TARGET_BYTES = 1e9
SORTS = ("median", "trimmed-mean")
BANDWIDTH_PERCENT = {10: 70, 32: 70}
KERNELS_ALONE = "fedserve, kernels alone"
SORT_SPEEDUPS = {10: 10, 32: 10, 100: 4}
_EVENT_REPEATS = 9


class Gpu(Device):
    def wait(self) -> None:
        self.backend.xp.cuda.runtime.deviceSynchronize()

    def kernel_seconds(self, call: Callable[[], Any]) -> float:
        """By CUDA events around each of fedserve's launches, so without Python's time."""
        card, events = cast(CudaBackend, self.backend).card, []
        cuda, launch = card.cupy.cuda, card.launch

        def timed(*arguments: Any, **options: Any) -> None:
            events.append((cuda.Event(), cuda.Event()))
            events[-1][0].record(cuda.Stream.null)
            launch(*arguments, **options)
            events[-1][1].record(cuda.Stream.null)

        with patch.object(card, "launch", timed):
            call()
        self.wait()
        return float(sum(cuda.get_elapsed_time(*pair) for pair in events)) / 1000

    def to_host(self, result: Any) -> NDArray[Any]:
        if isinstance(result, list):
            return np.array([self.to_host(each) for each in result])
        if isinstance(result, torch.Tensor):
            return result.cpu().numpy()
        return result if isinstance(result, np.ndarray) else self.backend.to_host(result)


def _median_trim(rows: Any) -> int:
    return (len(rows) - 1) // 2


class GpuSuite(Suite):
    name = "gpu"
    device: Gpu
    packages = ("torch", "cupy-cuda12x", "cupy-cuda13x")
    threads = 1
    notes = (
        "Times run from the Python call until the card is idle; the kernels' own are by CUDA "
        "events. Bandwidth counts bytes read and written. Targets are stated for at least "
        f"{TARGET_BYTES / 1e9:.0f} GB of updates.",
    )

    def __init__(self, backend: Backend) -> None:
        self.device = Gpu(backend)
        self.jobs = kernel_jobs(backend, self.threads)

    def rivals(self, setting: Setting) -> list[Form]:
        # PyTorch's is the driver's own. CuPy's is a kernel that reaches 40% of that on an H200.
        copy = Form("a copy", "floor", lambda x: x.clone()[0, :1], self.device.backend.to_torch)
        return [copy, *self._peers(setting.case)]

    def further_measurements(self, setting: Setting, rows: Any) -> list[Measurement]:
        call = partial(self.jobs[setting.case].run, rows)
        seconds = [self.device.kernel_seconds(call) for _ in range(_EVENT_REPEATS)]
        return [Measurement(setting, KERNELS_ALONE, "variant", seconds)]

    def _peers(self, case: str) -> list[Form]:
        backend = self.device.backend
        xp = backend.xp
        # With a reference of its own, a peer is checked on some columns only: float32 sums over
        # all of them can drift too far from the true value to pass.
        own = None if case in SORTS else self.jobs[case].reference

        def cupy(name: str, run: Callable[[Any], Any]) -> Form:
            return Form(name, "peer", run, reference=own)

        def pytorch(name: str, run: Callable[[Any], Any], other: Reference | None = None) -> Form:
            return Form(name, "peer", run, backend.to_torch, other or own)

        def sorts(trim: Callable[[Any], int]) -> list[Form]:
            return [
                pytorch("torch.sort", lambda x: middle_mean(x.sort(dim=0).values, trim(x))),
                cupy("cupy.sort", lambda x: middle_mean(xp.sort(x, axis=0), trim(x))),
            ]

        return {
            "mean": [
                pytorch("torch.mean", lambda x: x.mean(dim=0)),
                cupy("cupy.mean", lambda x: x.mean(axis=0)),
            ],
            "median": [
                *sorts(_median_trim),
                pytorch(
                    "torch.median (lower middle)",
                    lambda x: x.median(dim=0).values,
                    lambda x: np.sort(x, axis=0)[_median_trim(x)],
                ),
            ],
            "trimmed-mean": sorts(attackers),
            "distances": [
                pytorch("torch.cdist", lambda x: torch.cdist(x, x).square()),
                pytorch("torch X @ X.T", lambda x: distances_from_gram(x @ x.T)),
                cupy("CuPy X @ X.T", lambda x: distances_from_gram(x @ x.T)),
            ],
            "gram": [
                pytorch("torch X @ X.T", lambda x: x @ x.T),
                cupy("CuPy X @ X.T", lambda x: x @ x.T),
            ],
            "matvec": [
                pytorch("torch X @ v", lambda x: x @ x[0]),
                cupy("CuPy X @ v", lambda x: x @ x[0]),
            ],
            "candidates": [],
        }[case]

    def targets(self, setting: Setting, group: Sequence[Measurement]) -> Iterator[Target]:
        case, n = setting.case, setting.n
        ours, copy = fastest(group, "fedserve"), fastest(group, "floor")
        if 4 * n * setting.d < TARGET_BYTES or not (ours and copy):
            return
        if case in (*SORTS, "distances") and n in BANDWIDTH_PERCENT:
            rows_moved = n + (case in SORTS)
            for timed, what in (ours, "the call"), (fastest(group, "variant"), "its kernels"):
                if timed:
                    share = (rows_moved / timed.median) / (2 * n / copy.median)
                    name = f"{case}, n = {n}: share of the copy's bandwidth, {what}"
                    yield Target(name, 100 * share, "at least", BANDWIDTH_PERCENT[n], "%")
        if case in SORTS:
            yield from ahead_of_peers(group, SORT_SPEEDUPS.get(n))

    def run(self, *args: Any, **kwargs: Any) -> Report:
        """Targets here go by the matrix's size, not by the standard model's."""
        report = super().run(*args, **kwargs)
        groups = by_setting(report.measurements).items()
        report.targets = [target for pair in groups for target in self.targets(*pair)]
        report.notes = list(self.notes)
        return report

    def run_at(self, matrix_bytes: float, effort: Effort, out: Path) -> Report:
        """Each target's n, with as many columns as make a matrix of this size. Saves after each."""
        reports: list[Report] = []
        for n in TARGET_SIZES:
            reports.append(self.run([n], (int(matrix_bytes / (4 * n)) // 64 + 1) * 64, effort))
            whole = replace(
                reports[0],
                measurements=[each for report in reports for each in report.measurements],
                targets=[each for report in reports for each in report.targets],
            )
            whole.save(out)
        return whole


@errors_on_one_line()
def main() -> None:
    given = with_matrix_size(parser_of("bench.gpu", __doc__))
    suite = GpuSuite(choose_backend(given.device))
    report = suite.run_at(given.gigabytes * 1e9, Effort(seconds=0.1), given.out)
    for target in report.targets:
        verdict = "met" if target.met else "MISSED"
        print(f"{target.name}: {target.value:.1f}{target.unit}, target {target.bound}: {verdict}")


if __name__ == "__main__":
    main()
