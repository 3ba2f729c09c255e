"""The `scale` suite and its targets."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from bench.harness import WrongResult
from bench.machine import describe_machine
from bench.results import Measurement, Report, Target
from bench.rounds.contender import take_turns
from bench.rounds.ours import Fedserve
from bench.rounds.workload import Workload
from bench.scale.crowd import Crowd
from bench.scale.huge import Huge
from bench.scale.shards import Sharded
from fedserve.errors import unknown_choice
from fedserve.kernels.cpu import CpuBackend
from fedserve.wire.options import MAX_POLL_SECONDS

CASES = ("uploading", "connected", "huge", "spill", "bfloat16", "shards")
STATUS = "status"

_CROWD_MODEL = 250_000
_UPLOADING, _CONNECTED, _SELECTED = 1_000, 10_000, 100
_HUGE_MODEL = 540_000_000  # 2.01 GiB
_MEDIUM_MODEL, _MEDIUM_CLIENTS = 100 << 17, 8  # 50 MiB: budgets come out as whole MiB
_SHARDED = {_MEDIUM_CLIENTS: (2, 3), 3 * _MEDIUM_CLIENTS: (3,)}  # updates -> ranks
_UPLOADS = "fedserve_transfer_bytes_total", "upload"


class ScaleSuite:
    """`shrink` divides every size, for a quick look."""

    def __init__(self, folder: Path, seconds: float, shrink: int = 1) -> None:
        self._folder, self._seconds, self._shrink = folder, seconds, shrink
        self.report = Report("scale", describe_machine(CpuBackend(), ("grpcio",)))
        if shrink > 1:
            self.report.notes.append(f"Every size is divided by {shrink}.")

    def run(self, cases: Sequence[str], progress: Callable[[str], None]) -> Report:
        for case in cases:
            if case not in CASES:
                raise unknown_choice("case", case, CASES)
        for case in dict.fromkeys(cases or CASES):
            progress(case)
            small, large = (getattr(self, f"_{case}")(self._shrink * part) for part in (10, 1))
            self.report.targets += _growth(case, small, large)
        return self.report

    @cached_property
    def _idle_bytes(self) -> int:
        return Fedserve(Workload("median", 3, 100), self._folder).idle_bytes()

    def _record(self, case: str, contender: Fedserve) -> Measurement:
        self.report.measurements.append(contender.measurement(case, self._idle_bytes))
        return self.report.measurements[-1]

    def _uploading(self, divisor: int) -> Measurement:
        n = max(_UPLOADING // divisor, 1)
        return self._crowd("uploading", n, n, self._seconds)

    def _connected(self, divisor: int) -> Measurement:
        selected = max(_SELECTED // self._shrink, 1)
        # Long enough for every waiting client to renew its poll.
        seconds = max(self._seconds, 1.2 * MAX_POLL_SECONDS / self._shrink)
        return self._crowd("connected", selected, _CONNECTED // divisor, seconds)

    def _crowd(self, case: str, selected: int, connected: int, seconds: float) -> Measurement:
        with Crowd(Workload("median", selected, _CROWD_MODEL), self._folder, connected) as crowd:
            delays = crowd.status_delays(seconds)
            rounds = self._record(case, crowd)
        rounds.setting = replace(rounds.setting, n=connected)
        self.report.measurements.append(Measurement(rounds.setting, STATUS, "variant", delays))
        name = f"{connected:,} {case}: slowest of {len(delays)} status calls"
        bound = 250 if case == "uploading" else 100
        self.report.targets.append(Target(name, 1e3 * max(delays), "at most", bound, " ms"))
        return rounds

    def _huge(self, divisor: int) -> Measurement:
        with Huge(_HUGE_MODEL // divisor, self._folder) as huge:
            take_turns([huge], 0)
            return self._record("huge", huge)

    def _spill(self, divisor: int) -> Measurement:
        workload = Workload("median", _MEDIUM_CLIENTS, _MEDIUM_MODEL // divisor)
        budget = {"memory_budget_mb": max((workload.n * 4 * workload.d // 4) >> 20, 1)}
        with (
            Fedserve(workload, self._folder) as resident,
            Fedserve(workload, self._folder, "spilled", budget) as spilled,
        ):
            take_turns([resident, spilled], self._seconds)
            _require_same_models(resident, spilled)
            self._record("spill", resident)
            return self._record("spill", spilled)

    def _bfloat16(self, divisor: int) -> Measurement:
        workload = Workload("median", _MEDIUM_CLIENTS, _MEDIUM_MODEL // divisor)
        narrow = Fedserve(workload, self._folder, "bfloat16", run={"transfer": "bfloat16"})
        narrow.tolerance = 4 * 2**-9  # half a unit in the last place, for a median below 4
        with Fedserve(workload, self._folder) as wide, narrow:
            take_turns([wide, narrow], self._seconds)
            share = narrow.per_round(*_UPLOADS) / wide.per_round(*_UPLOADS)
            name = f"bfloat16, d = {workload.d:,}: upload bytes against float32"
            self.report.targets.append(Target(name, share, "at most", 0.5))
            self._record("bfloat16", wide)
            return self._record("bfloat16", narrow)

    def _shards(self, divisor: int) -> Measurement:
        d, traffic = _MEDIUM_MODEL // divisor, []
        for n, rank_counts in _SHARDED.items():
            workload = Workload("median", n, d)
            with ExitStack() as stack:
                alone = stack.enter_context(Fedserve(workload, self._folder))
                spread = [
                    stack.enter_context(Sharded(workload, self._folder, k)) for k in rank_counts
                ]
                take_turns([alone, *spread], self._seconds)
                cpu = self._record("shards", alone).cpu
                for each in spread:
                    _require_same_models(alone, each)
                    self.report.measurements.append(latest := each.measured())
                    self.report.targets += each.targets(latest, cpu)
                traffic.append(spread[-1].per_round("fedserve_shard_bytes_total", "rules"))
        name = f"shards, d = {d:,}: the rule's traffic at three times the updates"
        self.report.targets.append(Target(name, traffic[1] / traffic[0], "at most", 1.01))
        self.report.notes.append(
            f"With 3 ranks and d = {d:,}, the rule moves {traffic[1] / (4 * d):.2f} model sizes."
        )
        return latest


def _require_same_models(plain: Fedserve, other: Fedserve) -> None:
    for ours, theirs in zip(plain.server.history(), other.server.history(), strict=False):
        if ours.model_hash != theirs.model_hash:
            raise WrongResult(f"{other.name} has another model in round {ours.number}")


def _growth(case: str, small: Measurement, large: Measurement) -> Iterator[Target]:
    ratios = {
        "wall time": large.median / small.median,
        "server CPU": large.cpu / small.cpu,
        "memory": (large.extra_bytes or 0) / max(small.extra_bytes or 0, 1),
    }
    for name, ratio in ratios.items():
        bound = 11 if (case, name) == ("uploading", "server CPU") else 10  # sorting is n log n
        yield Target(f"{case}, at ten times the size: {name}", ratio, "at most", bound)
