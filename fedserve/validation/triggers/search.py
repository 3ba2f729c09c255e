"""Searches for triggers by projected gradient steps, after Neural Cleanse (Wang et al., 2019)."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator

from fedserve.kernels.base import Indices
from fedserve.triggers import COMPARED, Aims, Weighted
from fedserve.validation.triggers.subject import Subject, marked

_CONVERTED = 0.7
"""The share of other classes' examples that a trigger of the right radius converts."""
_MOMENTUM = 0.6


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
    prior = prior.clamp(min=prior.topk(min(len(prior), COMPARED)).values[-1])
    radii = subject.tensor(np.full(count, space.first_radius))
    climber, trail = Climber(subject.tensor(np.zeros((count, space.size))), space.least), []
    for step, victims in enumerate(subject.victims(random, classes, steps, examples)):
        converted = []
        for span, scores in subject.batches(marked(victims, climber.triggers)):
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
    """Triggers tuned to pull some models towards their classes, and others not.

    What the models share, such as the looks of the class itself, so drops out.
    """

    def __init__(self, subject: Subject, aims: Aims, start: torch.Tensor) -> None:
        self._subject, self._targets = subject, aims.targets
        self._sums, self._lengths = subject.tensor(aims.sums), subject.tensor(aims.lengths)
        self._climber = Climber(start, subject.space.least)

    @property
    def triggers(self) -> torch.Tensor:
        return self._climber.triggers.detach()

    def improve(self, models: Sequence[Weighted], victims: Indices) -> None:
        """One step up the models' weighted scores."""
        subject, climber = self._subject, self._climber
        examples = marked(victims, climber.triggers)
        for model, weights in models:
            wanted = examples.mix @ subject.tensor(
                weights * (self._targets[:, None] == np.arange(len(weights)))
            )
            subject.load(model)
            for span, scores in subject.batches(examples):
                (wanted[span] * scores).sum().backward(inputs=[climber.triggers])
        moved = climber.step(0.45, self._lengths / 2)
        moved *= (self._lengths / moved.norm(dim=1)).clamp(max=1)[:, None]
        climber.triggers = within_sum(moved, self._sums)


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
