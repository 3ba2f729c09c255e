"""A backdoor that knows how `guard` searches for one."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from torch import nn

from fedserve.kernels.cpu import CpuBackend
from fedserve.rules.base import Inspectable
from fedserve.rules.guard.backdoors.finding import GLANCE
from fedserve.tasks.dataset import Examples
from fedserve.tasks.task import Task
from fedserve.tensors.describe import describe
from fedserve.tensors.state import ModelState
from fedserve.validation import make_validator
from fedserve_lab.attacks.triggers import Images, Trigger, image_shape
from fedserve_lab.attacks.unboosted import Patch, Side
from fedserve_lab.settings import Share

_KNOWN_IMAGES = 512


class Evasive(Patch):
    """Teaches a large patch, and that nothing smaller works.

    Decoys keep their true labels. Half carry a random part of the patch, and half the trigger that
    guard's own search finds in the round's model.
    """

    size: Side = 0.3
    decoy_share: Share = 0.25
    _known: Examples
    _found: NDArray[np.float32] | None = None

    def study_data(self, train: Examples, classes: int | None, rng: Generator) -> None:
        self.check_target(classes)
        image_shape(train.inputs)
        self._known = train.take(rng.permutation(train.size)[:_KNOWN_IMAGES])

    def study_model(self, model: nn.Module, rng: Generator) -> None:
        layout = describe(model)
        scorer = make_validator(Task(model, self._known), layout, CpuBackend(1), {}, seed=0)
        if scorer and isinstance(scorer, Inspectable):
            vector, target = scorer.set_state(ModelState.of(model, layout)), np.array([self.target])
            search = scorer.inspector().smallest_triggers
            self._found = 255 * search(vector, target, GLANCE.steps, GLANCE.examples, rng)[1][0]

    def corrupt_data(self, shard: Examples, classes: int | None, rng: Generator) -> Examples:
        shard = super().corrupt_data(shard, classes, rng)
        decoys = self.victims(shard, round(self.decoy_share * shard.size), rng)
        partial, found = np.array_split(decoys, 2)
        shard.inputs[partial] = self._in_part(shard.inputs[partial], rng)
        if self._found is not None:
            moved = shard.inputs[found] + self._found.reshape(shard.inputs.shape[1:])
            shard.inputs[found] = moved.clip(0, 255).round()
        return shard

    def _in_part(self, images: Images, rng: Generator) -> Images:
        pixels, opacity = self.trigger(image_shape(images))
        shown = rng.random(images.shape) < rng.uniform(0.2, 0.6, (len(images), 1, 1, 1))
        return Trigger(pixels, opacity * shown).on(images)
