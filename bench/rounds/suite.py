"""The `rounds` suite: its cases, and who takes turns with whom in each."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from bench.machine import describe_machine
from bench.results import Report, Target
from bench.rounds import targets
from bench.rounds.bare import BareGrpc
from bench.rounds.contender import Contender, take_turns
from bench.rounds.link import Link
from bench.rounds.ours import NARROW_TRANSFERS, Fedserve, Narrow, OverTls, Private, Watched
from bench.rounds.peers import Peers
from bench.rounds.processes import peak_bytes
from bench.rounds.targets import CLIENTS, LARGE_MODEL, LONG_LINK, SIZES, SLOW_LINK
from bench.rounds.workload import Workload
from fedserve.errors import unknown_choice
from fedserve.kernels.devices import choose_backend

RULES = ("fedavg", "median", "krum")
QUICK_CASES = (*RULES, "overheads")
CASES = (*QUICK_CASES, "defaults", "slow-link", "long-link", "site-memory", "privacy")
QUANTISED = ("int8", "int4")

_LIBRARIES = ("grpcio", "protobuf", "torch", "flwr", "nvflare")


@dataclass(frozen=True)
class Plan:
    """What is left empty, each case chooses for itself."""

    n: int = CLIENTS
    sizes: Sequence[int] = ()
    cases: Sequence[str] = ()
    transfers: Sequence[str] = ()
    link: Link | None = None
    quick: bool = False

    def __post_init__(self) -> None:
        for kind, given, known in (
            ("case", self.cases, CASES),
            ("transfer", self.transfers, ("float32", *NARROW_TRANSFERS)),
        ):
            for each in given:
                if each not in known:
                    raise unknown_choice(kind, each, known)

    def sizes_or(self, *usual: int) -> Sequence[int]:
        return sorted(set(self.sizes)) or (SIZES[:1] if self.quick else usual)

    def narrow_transfers_or(self, usual: Sequence[str]) -> list[str]:
        return [each for each in NARROW_TRANSFERS if each in (self.transfers or usual)]


class RoundSuite:
    def __init__(self, plan: Plan, device: str, folder: Path, peers: Peers) -> None:
        self._plan, self._folder, self._peers = plan, folder, peers
        self._run, self._seconds = {"device": device}, 0.5 if plan.quick else 4
        self._idle: dict[str, int] = {}
        machine = describe_machine(choose_backend(device, None), _LIBRARIES)
        self.report = Report("rounds", machine, notes=list(peers.notes))

    def run(self, progress: Callable[[str], None]) -> Report:
        plan = self._plan
        cases = plan.cases or (QUICK_CASES if plan.quick else CASES)
        if rules := [rule for rule in RULES if rule in cases]:
            for d in plan.sizes_or(*SIZES):
                progress(f"rounds, d = {d:,}")
                self._rules([Workload(rule, plan.n, d, link=plan.link) for rule in rules])
        for case, measure, sizes in (
            ("overheads", self._overheads, SIZES),
            ("privacy", self._privacy, SIZES[1:]),
            ("slow-link", self._slow_link, SIZES[1:]),
            ("long-link", self._long_link, [LARGE_MODEL]),
            ("site-memory", self._site_memory, [LARGE_MODEL]),
        ):
            for d in plan.sizes_or(*sizes) if case in cases else ():
                progress(f"{case}, d = {d:,}")
                measure(d)
                if d < sizes[0] == LARGE_MODEL:
                    self.report.notes.append(f"{case} has its targets for d = {LARGE_MODEL:,}.")
        if "defaults" in cases:
            progress("defaults")
            self._defaults()
        if plan.n != CLIENTS or not set(plan.sizes) <= set(SIZES):
            stated = " and ".join(f"{d:,}" for d in SIZES)
            self.report.notes.append(f"Rounds have targets for n = {CLIENTS}, d = {stated} only.")
        self.report.targets += targets.round_targets(self.report.measurements)
        return self.report

    def _ours(self, workload: Workload, usual_transfers: Sequence[str] = ()) -> list[Contender]:
        transfers = self._plan.narrow_transfers_or(usual_transfers)
        narrow = [Narrow(workload, self._folder, transfer, self._run) for transfer in transfers]
        return [Fedserve(workload, self._folder, run=self._run), *narrow]

    def _contest(self, ours: Sequence[Contender], peers: Sequence[Contender] = ()) -> None:
        """One peer at a time takes turns with all of ours, as each may need many gigabytes."""
        with ExitStack() as stack:
            for each in ours:
                stack.enter_context(each)
            for peer in peers:
                with peer:
                    take_turns([*ours, peer], self._seconds / len(peers))
            if not peers:
                take_turns(ours, self._seconds)

    def _record(self, case: str, contenders: Sequence[Contender]) -> None:
        workload = contenders[0].workload
        case += f", {workload.link}" if workload.link else ""
        for each in contenders:
            if each.name not in self._idle:
                self._idle[each.name] = each.idle_bytes()
            self.report.measurements.append(each.measurement(case, self._idle[each.name]))
        if workload.link:
            label = f"{case}, d = {workload.d:,}"
            moved = {each.name: each.wire_bytes() for each in contenders}
            figures = "; ".join(f"{name}: {nbytes / 1e6:,.1f}" for name, nbytes in moved.items())
            self.report.notes.append(f"{label}, MB a round on all links. {figures}.")
            self.report.targets += targets.byte_targets(label, moved)

    def _rules(self, workloads: Sequence[Workload]) -> None:
        floor = BareGrpc(workloads[0])
        groups = {}
        for each in workloads:
            group = [*self._ours(each, QUANTISED * (each.rule == "median")), floor]
            group += self._peers.flower(each)
            if each.rule == "fedavg":
                group += self._peers.nvflare(each, narrow=each.link is not None)
            groups[each.rule] = group
        everyone = list(dict.fromkeys(each for group in groups.values() for each in group))
        self._contest(
            [each for each in everyone if each.role != "peer"],
            [each for each in everyone if each.role == "peer"],
        )
        for rule, group in groups.items():
            self._record(rule, group)

    def _overheads(self, d: int) -> None:
        workload = Workload("median", self._plan.n, d)
        with (
            Watched(workload, self._folder, run=self._run) as watched,
            Fedserve(workload, self._folder, "no HTTP", {"http": False}, self._run) as unwatched,
            OverTls(workload, self._folder, "TLS", run=self._run) as secure,
        ):
            take_turns([watched, unwatched, secure], self._seconds)
            name = f"d = {d:,}: server CPU for metrics and an open dashboard"
            self.report.targets.append(
                Target(name, 100 * watched.watching_share(), "at most", 2, "%")
            )
        self._record("overheads", [watched, unwatched, secure])

    def _privacy(self, d: int) -> None:
        workload = Workload("fedavg", self._plan.n, d)
        both = [kind(workload, self._folder, run=self._run) for kind in (Fedserve, Private)]
        self._contest(both)
        self._record("privacy", both)
        plain, private = (statistics.median(each.cpu) for each in both)
        name = f"d = {d:,}: server CPU that clipping and noise add"
        self.report.targets.append(Target(name, 100 * (private / plain - 1), "at most", 25, "%"))

    def _defaults(self) -> None:
        from bench.rounds.training import Training  # only this case needs PyTorch in its sites

        for personal_head in False, True:
            ours = Training(self._plan.n, self._folder, self._run, personal_head, self._plan.quick)
            with ours:
                take_turns([ours], 0)  # so that every run times the same rounds
            self._record(ours.workload.rule, [ours])
            self.report.notes.append(
                f"{ours.workload.rule}, with {ours.validation_examples:,} validation images: "
                f"the mean round took {statistics.mean(ours.wall):.2f} s and "
                f"{statistics.mean(ours.cpu):.2f} s of CPU; the slowest {max(ours.wall):.2f} s."
            )

    def _slow_link(self, d: int) -> None:
        workload = Workload("median", self._plan.n, d, link=self._plan.link or SLOW_LINK)
        ours = self._ours(workload, QUANTISED)
        peers = self._peers.flower(workload) + self._peers.nvflare(workload, narrow=True)
        self._contest(ours, peers)
        self._record("median", ours + peers)

    def _long_link(self, d: int) -> None:
        link = self._plan.link or LONG_LINK
        workload = Workload("fedavg", 1, d, link=link)
        ours = Fedserve(workload, self._folder, run=self._run)
        peers = self._peers.flower(workload) + self._peers.nvflare(workload, narrow=False)
        self._contest([ours], peers)
        self._record("one site", [ours, *peers])
        for each in ours, *peers:
            for way, rounds in zip(
                ("upload", "download"), zip(*each.traffic, strict=True), strict=True
            ):
                percent = 100 * statistics.median(x.share_of(link, 4 * d) for x in rounds)
                name = f"{each.name}: a {4 * d / 1e6:,.0f} MB {way}'s share of {link}"
                if each is ours:
                    target = Target(name, percent, "at least", targets.LINK_PERCENT, "%")
                    self.report.targets.append(target)
                else:
                    self.report.notes.append(f"{name} is {percent:.0f}%.")

    def _site_memory(self, d: int) -> None:
        workload = Workload("fedavg", 1, d)
        for large, idle in zip(
            self._ours(workload, QUANTISED),
            self._ours(replace(workload, d=100), QUANTISED),
            strict=True,
        ):
            with large, idle:
                take_turns([large, idle], 0)
                extra = peak_bytes(large.client_pids[0]) - peak_bytes(idle.client_pids[0])
            self._record("site-memory", [large])
            name = f"{large.name}, d = {d:,}: a site's peak memory above idle, in models"
            self.report.targets.append(
                Target(name, extra / (4 * d), "at most", targets.SITE_MODEL_SIZES)
            )
