"""Runs jobs at several sizes beside their floor and their peers. Needs only NumPy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from bench.harness import Device, Effort, Form, make_updates, measure
from bench.jobs import MODEL_SIZE, Job
from bench.machine import describe_machine
from bench.results import Measurement, Report, Setting, Target, by_setting, fastest
from fedserve.errors import ConfigError, unknown_choice


class Suite(ABC):
    name: str
    device: Device
    threads: int
    jobs: Mapping[str, Job]
    packages: Sequence[str]
    """Whose versions to record."""
    notes: Sequence[str] = ()

    @abstractmethod
    def rivals(self, setting: Setting) -> list[Form]:
        """The floor and the peers for one job."""

    @abstractmethod
    def targets(self, setting: Setting, group: Sequence[Measurement]) -> Iterator[Target]:
        """What must hold for one job at the standard model size."""

    def overall_targets(self, measurements: Sequence[Measurement]) -> Iterator[Target]:
        """What must hold across all jobs and sizes."""
        yield from ()

    def usual_cases(self, n: int) -> Sequence[str]:
        """Those that run at this size when none is named."""
        return list(self.jobs)

    def columns(self, n: int, d: int) -> int:
        return d

    def further_measurements(self, setting: Setting, rows: Any) -> list[Measurement]:
        """Of a job that has just been checked, by another clock than the harness's."""
        return []

    def limit_threads(self, report: Report) -> AbstractContextManager[object]:
        """Holds the peers to `threads`."""
        return nullcontext()

    def run(
        self,
        sizes: Sequence[int],
        d: int,
        effort: Effort,
        cases: Sequence[str] = (),
        progress: Callable[[Setting], None] = lambda setting: None,
    ) -> Report:
        for case in cases:
            if case not in self.jobs:
                raise unknown_choice("case", case, self.jobs)
        if min(sizes) < 3:
            raise ConfigError("n must be at least 3, the fewest updates that Krum takes")
        backend = self.device.backend
        report = Report(self.name, describe_machine(backend, self.packages), notes=[*self.notes])
        with self.limit_threads(report):
            for n in sizes:
                rows = backend.from_host(make_updates(n, self.columns(n, d)))
                for case in cases or self.usual_cases(n):
                    setting = Setting(case, n, rows.shape[1], self.threads, backend.name)
                    job = self.jobs[case]
                    progress(setting)
                    forms = [job.form, *self.rivals(setting)]
                    report.measurements += measure(
                        setting, forms, job.reference, rows, self.device, effort
                    )
                    report.measurements += self.further_measurements(setting, rows)
        if d == MODEL_SIZE:
            for setting, group in by_setting(report.measurements).items():
                report.targets += self.targets(setting, group)
            report.targets += self.overall_targets(report.measurements)
        else:
            report.notes.append(f"Targets are stated for d = {MODEL_SIZE:,} only.")
        return report


def _label(group: Sequence[Measurement]) -> str:
    return f"{group[0].setting.case}, n = {group[0].setting.n}"


def near_floor(group: Sequence[Measurement], at_most: float | None) -> Iterator[Target]:
    """The target, if there is one, for fedserve's time against the floor's."""
    ours, floor = fastest(group, "fedserve"), fastest(group, "floor")
    if at_most and ours and floor:
        name = f"{_label(group)}: time against {floor.form}"
        yield Target(name, ours.median / floor.median, "at most", at_most)


def ahead_of_peers(group: Sequence[Measurement], at_least: float | None) -> Iterator[Target]:
    """The target, if there is one, for fedserve's speed against the fastest peer in `group`."""
    ours, peer = fastest(group, "fedserve"), fastest(group, "peer")
    if at_least and ours and peer:
        name = f"{_label(group)}: speed against {peer.form}"
        yield Target(name, peer.median / ours.median, "at least", at_least)
