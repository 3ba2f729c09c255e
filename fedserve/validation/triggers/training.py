"""The server's own training against backdoors: of a witness, and to unlearn a trigger."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.random import Generator
from torch.nn import functional

from fedserve.kernels.base import Vector
from fedserve.triggers import Aims, Weighted
from fedserve.validation.triggers.search import Contrast
from fedserve.validation.triggers.subject import Marked, Subject

_WITNESS_STEPS, _WITNESS_BATCH = 64, 24
_UNLEARNING_STEPS, _UNLEARNING_BATCH, _TAUGHT_EXAMPLES = 48, 24, 512
_IMPORTANCE_BATCHES, _CONTRAST_EXAMPLES = 16, 8


def trained_witness(
    subject: Subject, model: Vector, first: Vector, rate: float, random: Generator
) -> Vector:
    """`first`, taught by Adam to give the scores of `model` on plain examples."""
    scorer, rows = subject.scorer, random.permutation(len(subject.labels))[:_TAUGHT_EXAMPLES]
    subject.load(model)
    answers = subject.scores(rows)
    witness = scorer.with_own_statistics(first, rows[: 4 * _WITNESS_BATCH]).copy()
    weights = _parameters(subject, witness)
    mean, square = torch.zeros_like(weights), torch.zeros_like(weights)
    # A class's mean score says nothing about any input, and would take most of the steps to learn.
    offset = -answers.mean(0)
    for step, pace in enumerate(_schedule(_WITNESS_STEPS), start=1):
        subject.load(witness)
        chosen = random.integers(len(rows), size=_WITNESS_BATCH)
        slope, errors = torch.zeros_like(weights), []
        for span, scores in subject.batches(rows[chosen]):
            errors.append(scores - answers[chosen[span]])
            slope += scorer.flat_gradient((errors[-1] - offset).square().sum()).nan_to_num_(0, 0, 0)
        offset = offset.lerp(torch.cat(errors).detach().mean(0), 0.5)
        mean.lerp_(slope, 0.1)
        square.lerp_(slope.square(), 0.01)
        scale = (square / (1 - 0.99**step)).sqrt_().add_(1e-12)
        weights.addcdiv_(mean, scale, value=-rate * pace / (1 - 0.9**step))
    return witness


def unlearned(
    subject: Subject,
    models: Sequence[Weighted],
    aims: Aims,
    known: torch.Tensor,
    step_length: float,
    random: Generator,
) -> Vector:
    """Teaches the last model to answer with a trigger as it now does without.

    No label is used, so the model does not fit the validation data any better. The triggers are
    the `known` ones, and a contrast's, which follow whatever is left of the backdoor.
    """
    repaired, target = models[-1][0].copy(), int(aims.targets[0])
    models = [*models[:-1], (repaired, models[-1][1])]
    contrast = Contrast(subject, aims, known[-len(aims.targets) :])
    rows = random.permutation(len(subject.labels))[:_TAUGHT_EXAMPLES]
    subject.load(repaired)
    answers, freedom = subject.scores(rows), _freedom(subject, random)
    weights = _parameters(subject, repaired)
    momentum, longest = torch.zeros_like(weights), 1e-30
    victims = subject.victims(random, aims.targets, _UNLEARNING_STEPS, _CONTRAST_EXAMPLES)
    for step, pace in enumerate(_schedule(_UNLEARNING_STEPS)):
        contrast.improve(models, victims[step])  # which leaves `repaired` loaded
        chosen = np.tile(random.integers(len(rows), size=_UNLEARNING_BATCH), 2)
        mix = subject.tensor(_mix(len(known), random))
        marked = Marked(rows[chosen], mix, torch.cat([contrast.triggers, known]))
        momentum *= 0.8
        for span, scores in subject.batches(marked):
            loss = _departure(scores, answers[chosen[span]], target, mix[span].any(1))
            momentum += subject.scorer.flat_gradient(loss).nan_to_num_(0, 0, 0)
        direction = momentum * freedom
        longest = max(0.9 * longest, float(direction.norm()))
        weights.sub_(direction, alpha=step_length * pace / longest)
    return repaired


def _parameters(subject: Subject, model: Vector) -> torch.Tensor:
    return subject.scorer.backend.to_torch(model)[: subject.scorer.layout.parameter_count]


def _schedule(steps: int) -> Iterator[float]:
    return (min(1, (step + 1) / 4, 2 * (1 - step / steps)) for step in range(steps))


def _freedom(subject: Subject, random: Generator) -> torch.Tensor:
    """High for the weights that plain examples hardly use, where a backdoor mostly lives."""
    importance = subject.tensor(0.0)
    for _ in range(_IMPORTANCE_BATCHES):
        for _, scores in subject.batches(subject.draw(random, 8)):
            probe = (scores * subject.tensor(random.standard_normal(scores.shape))).sum()
            importance = importance + subject.scorer.flat_gradient(probe).square()
    return 1 / (importance / importance.mean().clamp(min=1e-30) + 0.1)


def _mix(known: int, random: Generator) -> np.ndarray:
    """Half of a batch is plain. The rest has a fresh or a known trigger, at some strength."""
    count = _UNLEARNING_BATCH
    fresh, old = random.integers(2, size=count), 2 + random.integers(known, size=count)
    mix = np.zeros((2 * count, 2 + known))
    mix[np.arange(count), np.where(np.arange(count) % 2, fresh, old)] = random.uniform(
        0.7, 1.7, count
    )
    return mix


def _departure(
    scores: torch.Tensor, answers: torch.Tensor, target: int, is_marked: torch.Tensor
) -> torch.Tensor:
    """A trigger hides a little of an example, so only its pull towards `target` counts in full."""
    logs = scores.log_softmax(1), answers.log_softmax(1)
    overall = functional.kl_div(*logs, reduction="none", log_target=True).sum(1)
    pull = functional.smooth_l1_loss(scores[:, target], answers[:, target], reduction="none")
    return overall @ torch.where(is_marked, 0.3, 6.0) + pull @ torch.where(is_marked, 0.5, 1.0)
