"""The `rounds` suite and its targets."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from bench.jobs import MODEL_SIZE
from bench.machine import describe_machine, installed_version
from bench.results import Measurement, Report, Target, by_setting, fastest
from bench.rounds.bare import BareGrpc
from bench.rounds.contender import Contender, take_turns
from bench.rounds.ours import Fedserve, OverTls, Watched
from bench.rounds.workload import Workload
from fedserve.errors import unknown_choice
from fedserve.kernels.devices import choose_backend

SIZES = (MODEL_SIZE, 11_000_000)
CLIENTS = 10
RULES = ("fedavg", "median", "krum")
CASES = (*RULES, "overheads")


class RoundSuite:
    def __init__(self, device: str, folder: Path, seconds: float, with_flower: bool) -> None:
        self._device, self._folder, self._seconds = device, folder, seconds
        machine = describe_machine(choose_backend(device, None), ("grpcio", "protobuf", "flwr"))
        self.report = Report("rounds", machine)
        self._flower: type[Contender] | None = None
        if with_flower and installed_version("flwr"):
            from bench.rounds.flower import Flower

            self._flower = Flower
        elif with_flower:
            self.report.notes.append("Flower is left out; to add it: pip install flwr")
        self._idle: dict[str, int] = {}

    def run(
        self, n: int, sizes: Sequence[int], cases: Sequence[str], progress: Callable[[str], None]
    ) -> Report:
        for case in cases:
            if case not in CASES:
                raise unknown_choice("case", case, CASES)
        cases = cases or CASES
        for d in sizes:
            if rules := [rule for rule in RULES if rule in cases]:
                progress(f"rounds, d = {d:,}")
                self._rules([Workload(rule, n, d) for rule in rules])
            if "overheads" in cases:
                progress(f"overheads, d = {d:,}")
                self._overheads(Workload("median", n, d))
        if n != CLIENTS or not set(sizes) <= set(SIZES):
            stated = " and ".join(f"{d:,}" for d in SIZES)
            self.report.notes.append(f"Targets are stated for n = {CLIENTS}, d = {stated} only.")
        self.report.targets += targets(self.report.measurements)
        return self.report

    def _measure(self, case: str, contender: Contender) -> Measurement:
        if contender.name not in self._idle:
            self._idle[contender.name] = contender.idle_bytes()
        return contender.measurement(case, self._idle[contender.name])

    def _rules(self, workloads: Sequence[Workload]) -> None:
        with ExitStack() as stack:
            floor = stack.enter_context(BareGrpc(workloads[0]))
            ours = [
                stack.enter_context(Fedserve(each, self._folder, run={"device": self._device}))
                for each in workloads
            ]
            take_turns([floor, *ours], self._seconds)
            for each in ours:
                case = each.workload.rule
                self.report.measurements += [self._measure(case, each), self._measure(case, floor)]
        if self._flower is None:
            return
        for workload in workloads:  # one at a time, as each may need several gigabytes
            with self._flower(workload) as peer:
                take_turns([peer], self._seconds)
                self.report.measurements.append(self._measure(workload.rule, peer))

    def _overheads(self, workload: Workload) -> None:
        run = {"device": self._device}
        with (
            Watched(workload, self._folder, run=run) as watched,
            Fedserve(workload, self._folder, "no HTTP", {"http": False}, run) as unwatched,
            OverTls(workload, self._folder, "TLS", run=run) as secure,
        ):
            take_turns([watched, unwatched, secure], self._seconds)
            name = f"d = {workload.d:,}: server CPU for metrics and an open dashboard"
            self.report.targets.append(
                Target(name, 100 * watched.watching_share(), "at most", 2, "%")
            )
            for each in (watched, unwatched, secure):
                self.report.measurements.append(self._measure("overheads", each))


def targets(measurements: Sequence[Measurement]) -> Iterator[Target]:
    groups = by_setting(measurements)
    for setting, group in groups.items():
        ours, floor, peer = (fastest(group, role) for role in ("fedserve", "floor", "peer"))
        if not (ours and floor and setting.n == CLIENTS and setting.d in SIZES):
            continue
        label = f"{setting.case}, d = {setting.d:,}"
        allowed = round((setting.n + 5) * 4 * setting.d / 1e6 + 100)
        memory = (ours.extra_bytes or 0) / 1e6
        yield Target(f"{label}: peak memory above idle", memory, "at most", allowed, " MB")
        if setting.case == "fedavg":
            continue
        yield Target(f"{label}: CPU against {floor.form}", ours.cpu / floor.cpu, "at most", 2)
        if peer:
            yield Target(f"{label}: less CPU than {peer.form}", peer.cpu / ours.cpu, "at least", 5)
            speed = peer.median / ours.median
            yield Target(f"{label}: less wall time than {peer.form}", speed, "at least", 3)
        if plain := fastest(groups.get(replace(setting, case="fedavg"), ()), "fedserve"):
            slowdown = ours.median / plain.median
            yield Target(f"{label}: wall time against fedavg", slowdown, "at most", 1.15)
            yield Target(f"{label}: CPU against fedavg", ours.cpu / plain.cpu, "at most", 1.15)
