"""Searches for triggers by projected gradient steps, after Neural Cleanse (Wang et al., 2019)."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator

from fedserve.kernels.base import Indices, Vector
from fedserve.validation.triggers.subject import Marked, Subject, each_on_all

_CONTRAST_EXAMPLES = 8
_CONVERTED = 0.7
"""The share of other classes' examples that a trigger of the right radius converts."""
_MOMENTUM = 0.6
_LEVELLED = 10


def smallest_triggers(
    subject: Subject, classes: Indices, steps: int, examples: int, random: Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each class of the loaded model, a radius and a trigger.

    A radius grows while its trigger converts too few examples, and shrinks while too many.
    """
    space, count = subject.space, len(classes)
    wanted = torch.as_tensor(classes, device=subject.device).repeat_interleave(examples)
    # A class that the model favours anyway must not look like a backdoor's. Nor may one that it
    # has hardly learnt come within reach.
    prior = subject.usual(random).mean
    prior = prior.clamp(min=prior.topk(min(len(prior), _LEVELLED)).values[-1])
    radii = subject.tensor(np.full(count, space.first_radius))
    climber, trail = Climber(subject.tensor(np.zeros((count, space.size))), space.least), []
    victims = np.hstack([subject.draw(random, (steps, examples), outside=each) for each in classes])
    mix = torch.eye(count, device=subject.device).repeat_interleave(examples, 0)
    for step in range(steps):
        marked, converted = Marked(victims[step], mix, climber.triggers), []
        for span, scores in subject.batches(marked):
            scores = scores - prior
            loss = torch.nn.functional.cross_entropy(scores, wanted[span], reduction="sum")
            (-loss).backward(inputs=[climber.triggers])
            converted.append(scores.argmax(1) == wanted[span])
        is_rough = step < 0.6 * steps
        if step > 1:
            rates = torch.cat(converted).float().view(count, -1).mean(1)
            excess = (_CONVERTED - rates) * (0.6 if is_rough else 0.2)
            radii = (radii * excess.exp()).clamp(max=space.size)
        trail.append(radii)
        climber.triggers = within_sum(climber.step(0.6 if is_rough else 0.3, radii / 5), radii)
    return torch.stack(trail[-steps // 4 :]).mean(0), climber.triggers.detach()


class Contrast:
    """A sparse and a dense trigger, tuned to pull one model towards a class and another not.

    What the two models share, such as the looks of the class itself, so drops out.
    """

    def __init__(
        self, subject: Subject, target: int, start: torch.Tensor, limits: Sequence[float]
    ) -> None:
        """`limits`: the first one's sum of absolute values, and the second one's length."""
        self._subject, self._target, self._limits = subject, target, subject.tensor(limits)
        self._climber = Climber(start.expand(2, -1).clone(), subject.space.least)

    @property
    def triggers(self) -> torch.Tensor:
        return self._climber.triggers.detach()

    def weight_of(self, model: Vector, random: Generator) -> float:
        self._subject.load(model)
        return 1 / float(self._subject.usual(random).spread[self._target])

    def improve(self, models: Sequence[tuple[Vector, float]], random: Generator) -> None:
        """One step up the models' scores for the class, each with its weight."""
        subject, climber = self._subject, self._climber
        marked = each_on_all(
            climber.triggers, subject.draw(random, _CONTRAST_EXAMPLES, self._target)
        )
        for model, weight in models:
            subject.load(model)
            for _, scores in subject.batches(marked):
                (weight * scores[:, self._target].sum()).backward(inputs=[climber.triggers])
        sparse, dense = climber.step(0.4, self._limits[1]).split(1)
        dense = dense * (self._limits[1] / dense.norm()).clamp(max=1)
        climber.triggers = torch.cat([within_sum(sparse, self._limits[:1]), dense])


class Climber:
    """Follows each trigger's gradient, with steps in proportion to the trigger."""

    def __init__(self, triggers: torch.Tensor, least: float) -> None:
        self.triggers, self._least, self._momentum = triggers, least, torch.zeros_like(triggers)

    @property
    def triggers(self) -> torch.Tensor:
        return self._triggers

    @triggers.setter
    def triggers(self, triggers: torch.Tensor) -> None:
        self._triggers = triggers.detach().requires_grad_()

    def step(self, rate: float, first_length: torch.Tensor) -> torch.Tensor:
        now, slope = self.triggers.detach(), self.triggers.grad
        assert slope is not None
        self._momentum = _MOMENTUM * self._momentum + _unit(slope.nan_to_num(0, 0, 0))
        is_free = torch.where(self._momentum > 0, now < 1, now > self._least)
        lengths = now.norm(dim=1)
        lengths = torch.where(lengths > 0, rate * lengths, first_length)
        return (now + lengths[:, None] * _unit(self._momentum * is_free)).clamp(self._least, 1)


def _unit(rows: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.normalize(rows, dim=1, eps=1e-30)


def within_sum(rows: torch.Tensor, radii: torch.Tensor) -> torch.Tensor:
    """The nearest rows whose absolute values sum to at most `radii`. Most values become zero."""
    sizes = rows.abs()
    # NumPy sorts short rows ten times as fast as torch, and its running sums repeat on any device.
    descending = np.sort(sizes.cpu().numpy())[:, ::-1]
    excess = descending.cumsum(1) - radii.cpu().numpy()[:, None]
    cuts = (excess / np.arange(1, rows.shape[1] + 1, dtype=np.float32)).max(1, initial=0)
    return (sizes - torch.from_numpy(cuts).to(rows.device)[:, None]).clamp(min=0).copysign(rows)
