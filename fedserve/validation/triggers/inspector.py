"""What the rules see of this package. Models are flat vectors, and triggers NumPy rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from numpy.random import Generator

from fedserve.errors import CannotInspect, DeviceError, device_errors
from fedserve.kernels.base import Floats, Indices, Vector
from fedserve.names import error_line
from fedserve.seeding import seeded
from fedserve.triggers import Aims, Triggers, Weighted
from fedserve.validation.batches import Batch, nbytes
from fedserve.validation.metric import plain_outputs
from fedserve.validation.slopes import LossScorer
from fedserve.validation.triggers.search import Contrast, smallest_triggers
from fedserve.validation.triggers.spaces import possible_spaces
from fedserve.validation.triggers.subject import Subject, marked
from fedserve.validation.triggers.training import trained_witness, unlearned

_SAMPLE, _SAMPLE_BYTES = 256, 64 << 20
_LARGEST_TRIGGER = 1 << 22


class TriggerInspector:
    """Every method raises `CannotInspect` if the task's code fails."""

    def __init__(self, scorer: LossScorer) -> None:
        self._scorer, data, random = scorer, scorer.data, np.random.default_rng(0)
        with self._working():
            count = np.clip(_SAMPLE_BYTES // max(1, nbytes(data.take(slice(1)).inputs)), 2, _SAMPLE)
            rows = random.permutation(data.size)[:count]
            self._subject = self._first_that_works(data.take(rows), rows[:8])
            self.classes = self._subject.scores(rows[:1]).shape[1]
        self.labels, self.trigger_size = self._subject.labels, self._subject.space.size
        self.greatest_sum = self._subject.space.greatest_sum

    @property
    def work(self) -> float:
        return self._subject.work

    def _first_that_works(self, sample: Batch, rows: Indices) -> Subject:
        if not (self._scorer.classifies or self._is_binary(sample, rows)):
            raise CannotInspect("the model does not give each example one class")
        cause = "its validation inputs are neither numbers nor tokens for an nn.Embedding"
        for space in possible_spaces(self._scorer.replica.model, sample):
            if space.size > _LARGEST_TRIGGER:
                raise CannotInspect(f"an example has more than {_LARGEST_TRIGGER:,} values")
            subject = Subject(self._scorer, space)
            try:
                with device_errors():
                    _try_out(subject, rows)
                return subject
            except DeviceError:
                raise
            except Exception as error:
                cause = f"torch cannot differentiate the model by its inputs ({error_line(error)})"
        raise CannotInspect(cause)

    def _is_binary(self, sample: Batch, rows: Indices) -> bool:
        """Whether it gives one number for each example, whose target is 0 or 1."""
        batch = next(self._scorer.data.batches(rows))
        outputs, targets = plain_outputs(self._scorer.forward(batch)), sample.targets
        if not (isinstance(outputs, torch.Tensor) and isinstance(targets, torch.Tensor)):
            return False
        are_single = outputs.numel() == batch.size and targets.numel() == sample.size
        return are_single and set(targets.unique().tolist()) == {0, 1}

    @contextmanager
    def _working(self) -> Iterator[None]:
        try:
            with self._scorer.differentiating():
                yield
        except (DeviceError, CannotInspect):
            raise
        except (Exception, SystemExit) as error:
            raise CannotInspect(f"the task's code failed: {error_line(error)}") from error

    def smallest_triggers(
        self, model: Vector, classes: Indices, steps: int, examples: int, random: Generator
    ) -> tuple[Floats, Triggers]:
        with self._working():
            self._subject.load(model)
            radii, triggers = smallest_triggers(self._subject, classes, steps, examples, random)
        return radii.double().cpu().numpy(), triggers.cpu().numpy()

    def spreads(self, model: Vector, random: Generator) -> Floats:
        with self._working():
            self._subject.load(model)
            return self._subject.usual(random).spread.double().cpu().numpy()

    def examples(self, outside: int | None, count: int, random: Generator) -> Indices:
        return self._subject.draw(random, count, outside)

    def scores(self, model: Vector, rows: Indices, triggers: Triggers, carried: Indices) -> Floats:
        subject = self._subject
        with self._working():
            subject.load(model)
            scores = subject.scores(marked(rows, subject.tensor(triggers), carried))
        return scores.double().cpu().numpy()

    def witness(self, model: Vector, first: Vector, rate: float, random: Generator) -> Vector:
        with self._working():
            return trained_witness(self._subject, model, first, rate, random)

    def contrasted(
        self,
        models: Sequence[Weighted],
        aims: Aims,
        start: Triggers,
        steps: int,
        examples: int,
        random: Generator,
    ) -> Triggers:
        with self._working():
            contrast = Contrast(self._subject, aims, self._subject.tensor(start))
            for victims in self._subject.victims(random, aims.targets, steps, examples):
                contrast.improve(models, victims)
        return contrast.triggers.cpu().numpy()

    def unlearned(
        self,
        models: Sequence[Weighted],
        aims: Aims,
        known: Triggers,
        step_length: float,
        random: Generator,
    ) -> Vector:
        subject = self._subject
        with self._working():
            return unlearned(subject, models, aims, subject.tensor(known), step_length, random)

    def describe(self, model: Vector, trigger: Triggers) -> tuple[str, bytes | None]:
        space = self._subject.space
        self._subject.load(model)
        return space.describe(trigger), space.picture(trigger)


def _try_out(subject: Subject, rows: Indices) -> None:
    nothing = subject.tensor(np.zeros((1, subject.space.size))).requires_grad_()
    with seeded(0, subject.device):
        plain = subject.scores(rows)
    with seeded(0, subject.device):
        for span, scores in subject.batches(marked(rows, nothing)):
            scores[:, 0].sum().backward(inputs=[nothing])
            if (scores - plain[span]).norm() > 0.01 * plain.norm():
                raise ValueError("it answers otherwise when they are floats")
    if nothing.grad is None:
        raise ValueError("they have no gradient")
