"""Scores runs, sums them up over seeds, and compares the rules that met the same failure."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import combinations
from statistics import fmean, median
from typing import NamedTuple, TypeVar

from scipy.stats import mannwhitneyu

from fedserve_lab.study import metrics
from fedserve_lab.study.plan import Run
from fedserve_lab.study.store import Curves, Store

SIGNIFICANCE = 0.05
_AVERAGED = ("attack_success", "composite")
"""Every other metric is a median over seeds."""

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
Metrics = dict[str, float | None]


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


class ScoredRun(NamedTuple):
    run: Run
    curves: Curves
    metrics: Metrics


def score_runs(runs: Sequence[Run], store: Store) -> list[ScoredRun]:
    """The finished runs."""
    finished = [(run, curves) for run in runs if (curves := store.curves(run))]
    scores = {run.id: metrics.score(curves.accuracy, curves.classes) for run, curves in finished}
    scored = []
    for run, curves in finished:
        own, ideal, backdoor = scores[run.id], scores.get(run.ideal_id), curves.backdoor_accuracy
        found = asdict(own) | {
            "attack_success": int(own.attack_success),
            "backdoor_accuracy": metrics.final_value(backdoor) if backdoor else None,
            "degradation": metrics.degradation(own, ideal) if ideal else None,
            "composite": metrics.composite(own, ideal) if ideal and curves.classes else None,
        }
        scored.append(ScoredRun(run, curves, found))
    return scored


@dataclass(frozen=True, eq=False)
class Configuration:
    """One rule under one failure in one setup."""

    seeds: list[ScoredRun]

    @property
    def run(self) -> Run:
        return self.seeds[0].run

    @cached_property
    def finals(self) -> list[float]:
        return [metrics.final_value(seed.curves.accuracy) for seed in self.seeds]

    @property
    def final(self) -> float:
        return median(self.finals)

    @cached_property
    def metrics(self) -> Metrics:
        return {
            name: _summary(
                fmean if name in _AVERAGED else median, (seed.metrics[name] for seed in self.seeds)
            )
            for name in self.seeds[0].metrics
        }


def _summary(how: Callable[[list[float]], float], values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return how(known) if known else None


class Comparison(NamedTuple):
    better: Configuration
    worse: Configuration
    u: float
    p: float


@dataclass(frozen=True, eq=False)
class Scenario:
    """The rules under one failure in one setup."""

    configurations: list[Configuration]

    @property
    def run(self) -> Run:
        return self.configurations[0].run

    @cached_property
    def asked_for(self) -> list[Configuration]:
        return [c for c in self.configurations if not all(s.run.is_added_baseline for s in c.seeds)]

    @cached_property
    def winners(self) -> list[Configuration]:
        """Several in a tie, and none without a rival. The oracle knows too much to compete."""
        best = max((rival.final for rival in self._rivals), default=0)
        return [c for c in self._rivals if c.final == best] if len(self._rivals) > 1 else []

    @cached_property
    def _rivals(self) -> list[Configuration]:
        return [c for c in self.asked_for if c.run.settings.rule != "oracle"]

    @cached_property
    def comparisons(self) -> list[Comparison]:
        """Two-sided Mann–Whitney U tests on the seeds' final accuracies."""
        ordered = sorted(self.asked_for, key=lambda configuration: -configuration.final)
        return [_compare(better, worse) for better, worse in combinations(ordered, 2)]

    def wins_significantly(self, configuration: Configuration) -> bool:
        return self.winners == [configuration] and all(
            test.p < SIGNIFICANCE
            for test in self.comparisons
            if test.better is configuration and test.worse in self._rivals
        )


def _compare(better: Configuration, worse: Configuration) -> Comparison:
    u, p = map(float, mannwhitneyu(better.finals, worse.finals))
    all_equal = len({*better.finals, *worse.finals}) == 1  # for which SciPy may answer NaN
    return Comparison(better, worse, u, 1.0 if all_equal else p)


def scenarios(scored: Sequence[ScoredRun]) -> list[Scenario]:
    return [
        Scenario([Configuration(seeds) for seeds in grouped(runs, lambda s: s.run.rule).values()])
        for runs in grouped(scored, lambda s: (s.run.setup, s.run.failure)).values()
    ]


class Rank(NamedTuple):
    """One rule's record. From `composite` on, each figure is a mean over its scenarios."""

    rule: str
    scenarios: int
    top_ranks: int
    significant_top_ranks: int
    composite: float | None
    final_accuracy: float | None
    degradation: float | None
    attack_success: float | None
    stable_share: float | None


def ranking(among: Sequence[Scenario]) -> list[Rank]:
    entries = [(scenario, c) for scenario in among for c in scenario.asked_for]
    ranks = [
        Rank(
            rule,
            len(own),
            sum(c in scenario.winners for scenario, c in own),
            sum(scenario.wins_significantly(c) for scenario, c in own),
            *(_summary(fmean, (c.metrics[name] for _, c in own)) for name in Rank._fields[4:]),
        )
        for rule, own in grouped(entries, lambda entry: entry[1].run.rule).items()
    ]
    return sorted(ranks, key=lambda rank: (-(rank.composite or 0), -(rank.final_accuracy or 0)))
