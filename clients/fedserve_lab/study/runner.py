"""Works through the runs that a study still lacks."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from statistics import fmean

from fedserve_lab.study.executors import Executor
from fedserve_lab.study.metrics import final_value
from fedserve_lab.study.plan import Run
from fedserve_lab.study.store import Store


@dataclass(frozen=True)
class Step:
    run: Run
    final_accuracy: float | None
    """None: the run failed, and the store says why."""
    seconds_left: float | None


class Backlog:
    """The unfinished runs, and what the finished ones say about their cost."""

    def __init__(self, runs: Sequence[Run], store: Store) -> None:
        self._store = store
        self._seconds: dict[str, list[float]] = defaultdict(list)
        self.made_by: Counter[str] = Counter()
        """The finished runs, by the fedserve that made them."""
        unfinished = []
        for run in runs:
            if curves := store.curves(run):
                self._seconds[run.setup].append(curves.seconds)
                self.made_by[curves.made_by] += 1
            else:
                unfinished.append(run)
        # Seed by seed, and setups in turn: an early report and estimate then cover the whole grid.
        turns: dict[tuple[int, str], Iterator[int]] = defaultdict(count)
        self.runs = sorted(
            unfinished, key=lambda r: (r.settings.seed, next(turns[r.settings.seed, r.setup]))
        )
        self._left = Counter(run.setup for run in self.runs)

    def seconds_left(self, slots: int) -> float | None:
        """A run is expected to take as long as the others of its setup. None: nothing is known."""
        if not self._seconds:
            return None
        typical = {setup: fmean(seconds) for setup, seconds in self._seconds.items()}
        otherwise = fmean(typical.values())
        work = sum(typical.get(setup, otherwise) * runs for setup, runs in self._left.items())
        return work / max(1, min(slots, self._left.total()))

    def work(self, executor: Executor) -> Iterator[Step]:
        if not self.runs:
            return
        for run, (outcome, seconds) in executor.attempts(self.runs):
            self._left[run.setup] -= 1
            final = None
            if isinstance(outcome, str):
                self._store.save_error(run, outcome)
            else:
                final = final_value(self._store.save(run, outcome, seconds).accuracy)
                self._seconds[run.setup].append(seconds)
            yield Step(run, final, self.seconds_left(executor.slots))
