"""The suite's tables and targets. Scores are in points: percent, or hundredths of R² or Dice."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import mean
from typing import NamedTuple

from bench.field.catalogue import TASKS
from bench.field.faults import FAULTS
from bench.field.federation import Played, Run
from bench.field.suite import TRANSFER_CASES, TRANSFERS, Results

_COSTLY = 2.0  # points that a fault must cost FedAvg for its site to have to be named


class _Cell(NamedTuple):
    text: str
    is_met: bool = True

    def __str__(self) -> str:
        return self.text if self.is_met else f"**{self.text}**"


class _Task:
    def __init__(self, name: str, results: Results) -> None:
        self.name = name
        self._results = {run: played for run, played in results.items() if run.task == name}

    def runs(self, rule: str, faulty: bool) -> Results:
        return {
            run: played
            for run, played in self._results.items()
            if (run.rule, bool(run.share), run.transfer) == (rule, faulty, "float32")
            and (rule != "default" or not faulty or run.fault in FAULTS)
        }

    def cost_of(self, transfer: str, case: tuple[str, str, float]) -> float:
        """Points over float32."""
        return 100 * mean(
            played.score - self._results[replace(run, transfer="float32")].score
            for run, played in self._results.items()
            if (run.transfer, run.rule, run.fault, run.share) == (transfer, *case)
        )

    def score(self, rule: str) -> float:
        return 100 * mean(played.score for played in self.runs(rule, False).values())

    def lead(self, run: Run, rule: str) -> float:
        fault = "free-rider" if rule == "oracle" else run.fault
        other = self._results[replace(run, rule=rule, fault=fault)]
        return 100 * (self._results[run].score - other.score)

    def leads(self, rule: str, over: str, least: float) -> list[_Cell]:
        """The mean and the worst of the faults, each averaged over the seeds."""
        by_fault: dict[tuple[str, float], list[float]] = {}
        for run in self.runs(rule, True):
            by_fault.setdefault((run.fault, run.share), []).append(self.lead(run, over))
        leads = {fault: mean(values) for fault, values in by_fault.items()}
        worst = min(leads, key=leads.__getitem__)
        return [
            _Cell(f"{mean(leads.values()):+.1f}"),
            _Cell(f"{leads[worst]:+.1f} ({worst[0]}, {worst[1]:.0%})", leads[worst] >= least),
        ]


def _dropped(runs: Iterable[Played], most: float = 1) -> _Cell:
    counts = [(played.honest_dropped, played.honest_updates) for played in runs]
    share = sum(dropped for dropped, _ in counts) / sum(total for _, total in counts)
    return _Cell(f"{share:.1%}", share <= most)


def _count(runs: Iterable[Played], fails: Callable[[Played], object]) -> _Cell:
    failures = [bool(fails(played)) for played in runs]
    return _Cell(f"{sum(failures)} of {len(failures)}", mean(failures) <= 0.05)


def _clean(task: _Task) -> list[_Cell]:
    plain, runs = task.score("fedavg"), list(task.runs("default", False).values())
    leads = [task.score(rule) - plain for rule in ("default", "loss-alone")]
    cost, least = (
        mean(played.server_seconds / played.site_seconds for played in each)
        for each in (runs, task.runs("fedavg", False).values())
    )
    unsearched = task.runs("no-search", False).values()
    search = sum(p.server_seconds for p in runs) / sum(p.server_seconds for p in unsearched)
    return [
        _Cell(f"{plain:.1f}"),
        *(_Cell(f"{lead:+.1f}", lead >= -1) for lead in leads),
        _Cell(f"{task.score('validation-only') - plain:+.1f}"),
        _dropped(runs, 0.02),
        _count(runs, lambda played: played.honest_accused or played.stalled),
        _Cell(f"{cost:.1f}× ({least:.1f}×)", cost <= 2),
        _count(runs, lambda played: played.found_backdoor),
        _Cell(f"{search:.1f}×", search <= 2),
    ]


def _faults(task: _Task) -> list[_Cell]:
    runs = task.runs("default", True)
    costly = [
        p for run, p in runs.items() if task.lead(replace(run, rule="fedavg"), "oracle") < -_COSTLY
    ]
    named, seen = (sum(p.faulty_named for p in costly), sum(p.faulty_seen for p in costly))
    return [
        task.leads("fedavg", "oracle", -100)[0],
        *task.leads("default", "oracle", -2),
        _Cell(f"{named} of {seen}", named >= 0.9 * seen),
        _Cell(_count(runs.values(), lambda played: played.honest_accused).text),
    ]


def _no_data(task: _Task) -> list[_Cell]:
    lead, median = (task.score(rule) - task.score("fedavg") for rule in ("no-data", "median"))
    return [
        _Cell(f"{lead:+.1f}", lead >= -1),
        _Cell(f"{median:+.1f}"),
        _dropped(task.runs("no-data", False).values()),
        *task.leads("no-data", "median", -1),
    ]


def _transfer(task: _Task) -> list[_Cell]:
    leads = (task.cost_of(transfer, case) for transfer in TRANSFERS[1:] for case in TRANSFER_CASES)
    return [_Cell(f"{lead:+.1f}", lead >= -0.5) for lead in leads]


_TABLES: dict[str, tuple[str, Callable[[_Task], list[_Cell]], str]] = {
    "clean": (
        "With validation data and no fault: points over FedAvg",
        _clean,
        "FedAvg | `guard` | Without `train` | Validation data alone | Updates dropped | "
        "Runs that accuse or stall | Server ÷ site time (under FedAvg) | "
        "Runs that report a backdoor | Time with ÷ without that search",
    ),
    "faults": (
        "With a quarter or half of the sites faulty: points over FedAvg on the honest ones",
        _faults,
        "FedAvg, mean | `guard`, mean | `guard`, worst | Costly sites named | "
        "Runs that accuse an honest site",
    ),
    "no-data": (
        "Without validation data: points over FedAvg when clean, and over the median under attack",
        _no_data,
        "`screened-mean`, clean | `median`, clean | Updates dropped | Attacked, mean | "
        "Attacked, worst",
    ),
    "transfer": (
        "Quantised: points over float32, clean and with 30% of the sites attacking",
        _transfer,
        " | ".join(
            f"{transfer}: {case}"
            for transfer in TRANSFERS[1:]
            for case in ("`guard`, clean", "`guard`, sign-flip", "`screened-mean`, ALIE")
        ),
    ),
}


def tables(results: Results, parts: Sequence[str]) -> Iterator[str]:
    """Lines of Markdown."""
    tasks = [_Task(name, results) for name in TASKS if any(run.task == name for run in results)]
    for part in parts:
        title, cells, header = _TABLES[part]
        yield from (f"{title}.", "", f"| Task | {header} |", "|---" * (header.count("|") + 2) + "|")
        for task in tasks:
            label = f"`{task.name}`{'†' * TASKS[task.name].set_aside}"
            yield f"| {' | '.join(map(str, [label, *cells(task)]))} |"
        yield ""
    yield "Bold figures miss their target. † Set aside while the rules were designed."
