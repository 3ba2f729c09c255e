"""Finds the most accurate of several classifiers without running each on every example."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Judge = Callable[[int, NDArray[np.intp]], tuple[NDArray[np.bool_], NDArray[np.float32]] | None]
"""(candidate, examples) -> which it gets wrong, and by what margin the true class leads.
None if an output is not finite."""

_STEP = 256
# Racing drops a rival once it is, with 95% confidence, no more than half a point ahead.
_TOLERANCE = 0.005
_Z = 1.645
_FEWEST_FOR_A_SCORE = 1024


class _Runner:
    """One candidate's progress through the examples."""

    def __init__(self, judge: Judge, index: int, total: int) -> None:
        self.judge = judge
        self.index = index
        self.wrong = np.zeros(total, bool)
        self.margins = np.zeros(total, np.float32)
        self.seen = 0
        self.errors = 0.0

    def advance(self, order: NDArray[np.intp], count: int) -> None:
        examples = order[self.seen : self.seen + count]
        if len(examples) == 0 or self.errors == math.inf:
            return
        self.seen += len(examples)
        verdict = self.judge(self.index, examples)
        if verdict is None:
            self.errors = math.inf
        else:
            self.wrong[examples], self.margins[examples] = verdict
            self.errors += int(verdict[0].sum())

    def rank(self) -> tuple[float, int]:
        return self.errors, self.index

    def accuracy(self) -> float:
        return (self.seen - self.errors) / self.seen


def _scores(runners: list[_Runner], winner: _Runner) -> list[float | None]:
    return [
        runner.accuracy() if runner.seen == winner.seen or runner.errors == math.inf else None
        for runner in runners
    ]


def exact_contest(
    judge: Judge, candidates: int, order: NDArray[np.intp]
) -> tuple[int, list[float | None]]:
    """The winner of full passes, found by always advancing whoever has the fewest errors so far.

    The likely winner goes first. The rest then meet the examples it found hardest first, so that
    they make most of their errors, and pass its total, early.
    """
    runners = [_Runner(judge, index, len(order)) for index in range(candidates)]
    for runner in runners:
        runner.advance(order, _STEP)
    best = min(runners, key=_Runner.rank)
    best.advance(order, len(order))
    rest = order[_STEP:]
    order = np.concatenate([order[:_STEP], rest[np.argsort(best.margins[rest], kind="stable")]])
    while (best := min(runners, key=_Runner.rank)).seen < len(order) and best.errors < math.inf:
        best.advance(order, _STEP)
    return best.index, _scores(runners, best)


def race(judge: Judge, candidates: int, order: NDArray[np.intp]) -> tuple[int, list[float | None]]:
    """A winner by paired tests on examples in random `order`; its score is on those it has seen."""
    runners = [_Runner(judge, index, len(order)) for index in range(candidates)]
    racing = runners
    while True:
        for runner in racing:
            runner.advance(order, _STEP)
        leader = min(racing, key=_Runner.rank)
        if leader.errors == math.inf:
            if all(runner.errors == math.inf for runner in runners):
                return 0, _scores(runners, leader)
            return exact_contest(judge, candidates, order)  # a dropped rival wins after all
        racing = [runner for runner in racing if runner is leader or _may_win(runner, leader)]
        if leader.seen == len(order) or (len(racing) == 1 and leader.seen >= _FEWEST_FOR_A_SCORE):
            return leader.index, _scores(runners, leader)


def _may_win(rival: _Runner, leader: _Runner) -> bool:
    disagreements = int((rival.wrong != leader.wrong).sum())
    behind = rival.errors - leader.errors
    return behind + _TOLERANCE * leader.seen < _Z * math.sqrt(disagreements + 1)
