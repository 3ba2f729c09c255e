"""The jobs that the `kernels` and `rules` suites time: fedserve's form and a float64 reference."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

import fedserve
from bench.harness import Form, Reference
from fedserve.kernels.base import Backend, Floats, Indices
from fedserve.rules.base import RoundContext
from fedserve.rules.ensemble import DEFAULT_MEMBERS, Ensemble
from fedserve.rules.registry import default_f, make_rule

MODEL_SIZE = 1_250_858
"""Targets are stated for this many parameters."""


@dataclass(frozen=True)
class Job:
    run: Callable[[Any], Any]
    reference: Reference
    prepare: Callable[[Any], Any] = lambda rows: rows

    @property
    def form(self) -> Form:
        return Form("fedserve", "fedserve", self.run, self.prepare)


def attackers(rows: Any) -> int:
    return default_f(len(rows))


def middle_mean(ordered: Any, trim: int) -> Any:
    """The mean of sorted rows without `trim` at each end, in any array library."""
    return ordered[trim : len(ordered) - trim].mean(0)


def distances_from_gram(gram: Any) -> Any:
    norms = gram.diagonal()
    return norms[:, None] + norms[None, :] - 2 * gram


def _median(rows: Floats) -> Floats:
    return np.median(rows, axis=0)


def _lowest(values: Floats, count: int) -> Indices:
    return np.argsort(values, kind="stable")[..., :count]


def _krum_scores(distances: Floats, spared: int) -> Floats:
    return np.sort(distances)[:, 1 : max(2, len(distances) - spared)].sum(axis=1)


def multi_krum(rows: Floats, count: int | None = None, spared: int = 1) -> Floats:
    """A score leaves out the f + `spared` farthest. ByzFL and ByzPy spare none."""
    f = attackers(rows)
    scores = _krum_scores(distances_from_gram(rows @ rows.T), f + spared)
    return rows[_lowest(scores, count or len(rows) - f)].mean(axis=0)


def around_median(rows: Floats, keep: int, median: Reference = _median) -> Floats:
    ordered = np.sort(rows.T)
    nearest = _lowest(abs(ordered - median(rows)[:, None]), keep)
    return np.take_along_axis(ordered, nearest, axis=1).mean(axis=1)


def _bulyan(rows: Floats) -> Floats:
    n, distances = len(rows), distances_from_gram(rows @ rows.T)
    f, left = min(attackers(rows), (n - 3) // 4), list(range(n))
    while len(left) > 2 * f:
        left.pop(int(_krum_scores(distances[np.ix_(left, left)], f + 1).argmin()))
    return around_median(np.delete(rows, left, axis=0), n - 4 * f)


def _lengths(rows: Floats) -> Floats:
    return np.linalg.norm(rows, axis=1)


def _geometric_median(rows: Floats) -> Floats:
    point = rows.mean(axis=0)
    for _ in range(100):
        point = np.average(rows, axis=0, weights=1 / np.maximum(_lengths(rows - point), 1e-6))
    return point


def _clipped(rows: Floats, radius: float) -> Floats:
    return rows * np.minimum(1, radius / _lengths(rows))[:, None]


def _clipped_mean(rows: Floats) -> Floats:
    return _clipped(rows, float(np.median(_lengths(rows)))).mean(axis=0)


def _foolsgold(rows: Floats) -> Floats:
    directions = rows / _lengths(rows)[:, None]
    cosines = directions @ directions.T * (1 - np.eye(len(rows)))
    likeness = cosines.max(axis=1) + 1e-300
    weights = 1 - (cosines * np.minimum(1, likeness[:, None] / likeness)).max(axis=1)
    weights = np.where(weights == weights.max(), 0.99, weights / weights.max())
    return np.average(rows, axis=0, weights=np.clip(np.log(weights / (1 - weights)) + 0.5, 0, 1))


def _arc(rows: Floats) -> Floats:
    n, f = len(rows), attackers(rows)
    return _clipped(rows, np.sort(_lengths(rows))[n - 1 - 2 * f * (n - f) // n])


def bucket_order(n: int) -> Indices:
    """The rows as `aggregate` pairs them up."""
    return np.argsort(RoundContext([], np.ones(n)).random().permutation(n))


def _pairs(rows: Floats) -> Floats:
    order = bucket_order(len(rows))
    return np.array([rows[order[i : i + 2]].mean(axis=0) for i in range(0, len(rows), 2)])


def _mixed(rows: Floats) -> Floats:
    count, mixing = len(rows) - attackers(rows), np.zeros((len(rows), len(rows)))
    np.put_along_axis(mixing, _lowest(distances_from_gram(rows @ rows.T), count), 1 / count, axis=1)
    return mixing @ rows


def then(step: Reference, rule: Reference) -> Reference:
    return lambda rows: rule(step(rows))


STEPS: dict[str, Reference] = {"arc": _arc, "bucketing": _pairs, "nnm": _mixed}
RULE_REFERENCES: dict[str, Reference] = {
    "fedavg": lambda rows: rows.mean(axis=0),
    "median": _median,
    "trimmed-mean": lambda rows: middle_mean(np.sort(rows, axis=0), attackers(rows)),
    "krum": lambda rows: multi_krum(rows, 1),
    "multi-krum": multi_krum,
    "bulyan": _bulyan,
    "mean-around-median": lambda rows: around_median(rows, len(rows) - attackers(rows)),
    "cge": lambda rows: rows[_lowest(_lengths(rows), len(rows) - attackers(rows))].mean(axis=0),
    "geometric-median": _geometric_median,
    "centered-clipping": _clipped_mean,  # in its first round
    "clipped-mean": _clipped_mean,
    "screened-mean": lambda rows: rows.mean(axis=0),  # no benchmark row stands out
    "foolsgold": _foolsgold,
    **{f"{step}+median": then(STEPS[step], _median) for step in STEPS},
}


def rule_job(case: str, threads: int) -> Job:
    """Through the public function, so its checks and its allocation are timed too."""
    step, _, rule = case.rpartition("+")
    params: dict[str, Any] = {step: 2 if step == "bucketing" else True} if step else {}
    # Lenient, so that Bulyan lowers f to what n allows.
    run = partial(fedserve.aggregate, rule=rule, threads=threads, strict=False, **params)
    return Job(run, RULE_REFERENCES[case])


def candidates_job(backend: Backend) -> Job:
    """The ensemble's four candidates, without their validation."""

    @cache  # a server builds its rule once
    def ensemble(n: int) -> Ensemble:
        return Ensemble(
            members={name: make_rule(name, clients_per_round=n) for name in DEFAULT_MEMBERS}
        )

    def run(rows: Any) -> Any:
        n = len(rows)
        context = RoundContext([str(row) for row in range(n)], np.ones(n))
        outcomes = ensemble(n).propose(backend.matrix(rows), context)
        return [outcome.update for outcome in outcomes.values()]

    return Job(
        run, lambda rows: np.array([RULE_REFERENCES[name](rows) for name in DEFAULT_MEMBERS])
    )


def kernel_jobs(backend: Backend, threads: int) -> dict[str, Job]:
    return {
        "mean": rule_job("fedavg", threads),
        "median": rule_job("median", threads),
        "trimmed-mean": rule_job("trimmed-mean", threads),
        "distances": Job(
            lambda rows: backend.matrix(rows).squared_distances,
            lambda rows: distances_from_gram(rows @ rows.T),
        ),
        "gram": Job(lambda rows: backend.matrix(rows).gram, lambda rows: rows @ rows.T),
        "matvec": Job(
            lambda rows: backend.matrix(rows).matvec(rows[0]), lambda rows: rows @ rows[0]
        ),
        "candidates": candidates_job(backend),
    }
