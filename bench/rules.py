"""`fedserve.aggregate`: every rule beside its peers, and its slow corners beside their floors."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from bench.cpu import CpuSuite
from bench.harness import Form
from bench.jobs import RULE_REFERENCES, Job, rule_job
from bench.machine import installed_version
from bench.peers import PEERS
from bench.results import Measurement, Setting, Target
from bench.suite import ahead_of_peers, near_floor

SIZES = (10, 32, 100, 300, 1000, 4000)
SPEEDUPS = {"median": 50, "trimmed-mean": 12, "krum": 8}
SPEEDUP_SIZES = (10, 32)
MOST_FULL_ROWS = 100
"""More updates than this share as many values, so that they fit in memory."""

_INPUT_KINDS: dict[str, tuple[Callable[[Any], Any], float]] = {
    "float16": (lambda rows: rows.astype(np.float16), 1),
    "bfloat16": (lambda rows: rows.astype(ml_dtypes.bfloat16), 1),
    "float64": (lambda rows: rows.astype(np.float64), 2.5),
    "column-major": (np.asfortranarray, 3),
}
_REMEMBERING = "foolsgold with memory"

BOUNDS: dict[str, dict[int, float]] = {
    "median": {100: 1.7, 1000: 4},
    "krum": {100: 0.5, 300: 1.1, 1000: 1.1, 4000: 1.1},
    "foolsgold": {300: 1.1, 1000: 1.1, 4000: 1.1},
    _REMEMBERING: {300: 1.1, 1000: 1.1, 4000: 1.1},
    "bulyan": {1000: 2},
    "nnm+median": {1000: 3.5},
    "geometric-median": {10: 3},
    **{
        f"{rule} of {kind}": {10: bound, 100: bound}
        for rule in ("median", "krum")
        for kind, (_, bound) in _INPUT_KINDS.items()
    },
}
"""By case and n, the most time that fedserve may take, in units of the case's floor."""

# The peers' other rules take seconds a call, and gigabytes, beyond ten updates.
_MOST_ROWS_FOR_PEERS = dict.fromkeys(["fedavg", *SPEEDUPS], MOST_FULL_ROWS - 1)


def _of_kind(job: Job, convert: Callable[[Any], Any]) -> Job:
    def reference(rows: Any) -> Any:
        return convert(job.reference(convert(rows).astype(np.float64))).astype(np.float64)

    return Job(job.run, reference, convert)


def _remembering(job: Job) -> Job:
    """The same updates each time, so the histories grow but the result stays."""
    run: Callable[..., Any] = job.run
    return Job(lambda given: run(given[0], memory=given[1]), job.reference, lambda rows: (rows, {}))


class RuleSuite(CpuSuite):
    name = "rules"
    packages = ("torch", "scipy", "byzfl", "byzpy", "flwr")

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        jobs = {rule: rule_job(rule, threads) for rule in RULE_REFERENCES}
        jobs[_REMEMBERING] = _remembering(jobs["foolsgold"])
        for rule in ("median", "krum"):
            for kind, (convert, _) in _INPUT_KINDS.items():
                jobs[f"{rule} of {kind}"] = _of_kind(jobs[rule], convert)
        self.jobs = jobs
        self._peers, notes = [], []
        for title, package, forms, command in PEERS:
            if version := installed_version(package):
                self._peers.append(forms(f"{title} {version}"))
            else:
                notes.append(f"{title} is left out; to add it: {command}")
        notes.append(f"Beyond n = {MOST_FULL_ROWS}, d shrinks so that n × d stays the same.")
        if "OPENBLAS_CORETYPE" in os.environ:
            notes.append("OPENBLAS_CORETYPE is set, which may slow BLAS and flatter fedserve.")
        self.notes = notes

    def columns(self, n: int, d: int) -> int:
        return max(1, d * MOST_FULL_ROWS // max(n, MOST_FULL_ROWS))

    def usual_cases(self, n: int) -> Sequence[str]:
        with_target = [case for case in self.jobs if n in BOUNDS.get(case, ())]
        every_rule = RULE_REFERENCES if n < MOST_FULL_ROWS or not with_target else ()
        return list(dict.fromkeys([*every_rule, *with_target]))

    def rivals(self, setting: Setting) -> list[Form]:
        if setting.n > _MOST_ROWS_FOR_PEERS.get(setting.case, 10):
            return [self._floor(setting)]
        peers = (form for peer in self._peers for form in peer.get(setting.case, ()))
        return [self._floor(setting), *peers]

    def _floor(self, setting: Setting) -> Form:
        rule, _, kind = setting.case.partition(" of ")
        if kind:
            return Form("float32", "floor", self.jobs[rule].run)
        if rule == "geometric-median":
            return Form("the median", "floor", self.jobs["median"].run)
        if rule != "median" and setting.n in BOUNDS.get(rule, ()):
            return Form("BLAS X @ X.T", "floor", lambda rows: rows @ rows.T)
        return self.floor

    def targets(self, setting: Setting, group: Sequence[Measurement]) -> Iterator[Target]:
        yield from near_floor(group, BOUNDS.get(setting.case, {}).get(setting.n))
        if setting.n in SPEEDUP_SIZES:
            yield from ahead_of_peers(group, SPEEDUPS.get(setting.case))
