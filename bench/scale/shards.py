"""fedserve under torchrun. Its CPU time is that of all the ranks, and of torchrun."""

import copy
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from bench.results import Measurement, Target
from bench.rounds.ours import Fedserve
from bench.rounds.processes import family, peak_bytes
from bench.rounds.workload import Workload


def _peaks(torchrun: int) -> list[int]:
    """In the order in which the ranks were started."""
    return [peak_bytes(pid) for pid in family(torchrun)[1:]]


class Sharded(Fedserve):
    def __init__(self, workload: Workload, folder: Path, ranks: int) -> None:
        super().__init__(workload, folder, f"{ranks} ranks")
        self.ranks = ranks

    def processes(self, server: int) -> list[int]:
        return family(server)

    def measured(self) -> Measurement:
        """Its memory is that of the fullest rank, above that rank's with next to no model."""
        with ExitStack() as stack:
            idle = _peaks(copy.copy(self).start_server(stack, replace(self.workload, d=100)))
        extra = [peak - base for peak, base in zip(_peaks(self.pid), idle, strict=True)]
        return replace(self.measurement("shards", 0), extra_bytes=max(extra))

    def targets(self, measured: Measurement, cpu_alone: float) -> list[Target]:
        n, d = self.workload.n, self.workload.d
        name = f"{self.ranks} ranks, n = {n}, d = {d:,}"
        beyond_share = (measured.extra_bytes or 0) / (4 * d) - n / self.ranks
        return [
            Target(f"{name}: CPU against one process", measured.cpu / cpu_alone, "at most", 2),
            Target(f"{name}: most memory beyond a share", beyond_share, "at most", 5, " models"),
        ]
