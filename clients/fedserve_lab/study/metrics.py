"""What one run's accuracy curve says. Accuracies run from 0 to 1, one for each round."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedserve_lab.result import tail_length

CHANCE_MARGIN = 0.01
SPIKE_DROP = 0.10
_ROUNDING = 1e-9  # accuracies are ratios of counts, so they land exactly on thresholds


@dataclass(frozen=True)
class Scores:
    final_accuracy: float
    """The median over the last tenth of the rounds."""
    auc: float
    """The mean over all rounds."""
    variance: float
    """Over the last 100 rounds, in squared percentage points."""
    spikes: int
    """Rounds that lost more than ten points."""
    attack_success: bool
    """The run ended no better than guessing."""
    stable_share: float
    """After the first tenth: the share of rounds above chance and within 10% of the best so far."""
    convergence_round: int | None
    """The first round whose trailing five-round mean reaches 95% of the final accuracy."""


def final_value(curve: Sequence[float]) -> float:
    return float(np.median(curve[-tail_length(len(curve)) :]))


def score(curve: Sequence[float], classes: int | None) -> Scores:
    """Without classes there is no chance level, so no attack counts as a success."""
    accuracy = np.asarray(curve, dtype=np.float64)
    final = final_value(curve)
    chance = 1 / classes + CHANCE_MARGIN + _ROUNDING if classes else -np.inf
    near_best = accuracy >= 0.9 * np.maximum.accumulate(accuracy) - _ROUNDING
    stable = near_best & (accuracy > chance)
    return Scores(
        final_accuracy=final,
        auc=float(accuracy.mean()),
        variance=float(np.var(100 * accuracy[-100:])),
        spikes=int(np.sum(-np.diff(accuracy) > SPIKE_DROP + _ROUNDING)),
        attack_success=final <= chance,
        stable_share=float(stable[len(accuracy) // 10 :].mean()),
        convergence_round=None if final <= chance else _convergence_round(curve, final),
    )


def _convergence_round(curve: Sequence[float], final: float) -> int | None:
    for number in range(5, len(curve) + 1):
        if sum(curve[number - 5 : number]) / 5 >= 0.95 * final - _ROUNDING:
            return number
    return None


def degradation(run: Scores, ideal: Scores) -> float | None:
    """The share of the ideal (failure-free FedAvg) accuracy that was lost."""
    return 1 - run.final_accuracy / ideal.final_accuracy if ideal.final_accuracy > 0 else None


def composite(run: Scores, ideal: Scores) -> float:
    """From 0 to 100: half for final accuracy, a quarter each for AUC and stability."""
    if run.attack_success:
        return 0.0
    final = run.final_accuracy / max(run.final_accuracy, ideal.final_accuracy)
    auc = run.auc / max(run.auc, ideal.auc)
    return 100 * (0.5 * final + 0.25 * auc + 0.25 * run.stable_share)
