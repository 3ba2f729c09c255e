"""What the CPU suites share: the floor, and equal threads for everyone."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from threadpoolctl import threadpool_info, threadpool_limits

from bench.harness import Device, Form
from bench.results import Report
from bench.suite import Suite
from fedserve.kernels.cpu import CpuBackend


class CpuSuite(Suite):
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.backend = CpuBackend(threads)
        self.device = Device(self.backend)
        self.floor = Form("one read", "floor", lambda matrix: matrix.read(), self.backend.matrix)

    @contextmanager
    def limit_threads(self, report: Report) -> Iterator[None]:
        report.machine["BLAS"] = ", ".join(
            f"{pool['internal_api']} {pool['version']} for {pool.get('architecture', 'this CPU')}"
            for pool in threadpool_info()
            if pool["user_api"] == "blas"
        )
        before = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            with threadpool_limits(self.threads):
                yield
        finally:
            torch.set_num_threads(before)
