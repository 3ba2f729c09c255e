"""The jobs that the `kernels` and `rules` suites time: fedserve's form and a float64 reference."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

import fedserve
from bench.harness import Form, Reference
from fedserve.kernels.base import Backend, Floats
from fedserve.rules.base import RoundContext
from fedserve.rules.ensemble import DEFAULT_MEMBERS, Ensemble
from fedserve.rules.registry import default_f, make_rule

MODEL_SIZE = 1_250_858
"""Targets are stated for this many parameters."""


@dataclass(frozen=True)
class Job:
    run: Callable[[Any], Any]
    reference: Reference

    @property
    def form(self) -> Form:
        return Form("fedserve", "fedserve", self.run)


def attackers(rows: Any) -> int:
    return default_f(len(rows))


def middle_mean(ordered: Any, trim: int) -> Any:
    """The mean of sorted rows without `trim` at each end, in any array library."""
    return ordered[trim : len(ordered) - trim].mean(0)


def distances_from_gram(gram: Any) -> Any:
    norms = gram.diagonal()
    return norms[:, None] + norms[None, :] - 2 * gram


def _krum(rows: Floats) -> Floats:
    nearest = np.sort(distances_from_gram(rows @ rows.T))[:, 1 : len(rows) - attackers(rows) - 1]
    return rows[nearest.sum(axis=1).argmin()]


RULE_REFERENCES: dict[str, Reference] = {
    "fedavg": lambda rows: rows.mean(axis=0),
    "median": lambda rows: np.median(rows, axis=0),
    "trimmed-mean": lambda rows: middle_mean(np.sort(rows, axis=0), attackers(rows)),
    "krum": _krum,
}


def rule_job(rule: str, threads: int) -> Job:
    """Through the public function, so its checks and its allocation are timed too."""
    return Job(partial(fedserve.aggregate, rule=rule, threads=threads), RULE_REFERENCES[rule])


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
