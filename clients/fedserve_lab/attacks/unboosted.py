"""Backdoors in updates of honest length, which no limit on length can stop."""

from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt

from fedserve.errors import ConfigError
from fedserve.tasks.dataset import Examples, Rows
from fedserve_lab.attacks import triggers
from fedserve_lab.attacks.backdoor import TEST_EXAMPLES, Backdoor
from fedserve_lab.attacks.base import RoundView, Updates, class_count
from fedserve_lab.attacks.scaling import norms, with_norm
from fedserve_lab.attacks.triggers import Images, Trigger, image_shape
from fedserve_lab.settings import Share

Side = Annotated[float, Field(gt=0, le=1)]


class Unboosted(Backdoor):
    """Scales each update down to at most `strength` times the median honest norm."""

    strength: float = 1
    poison_share: Share = 0.25
    colludes: ClassVar[bool] = True

    def corrupt_updates(self, view: RoundView) -> Updates:
        longest = self.strength * np.median(norms(view.known))
        return with_norm(view.own, np.minimum(norms(view.own), longest))


class Patch(Unboosted):
    """A square of any pattern, anywhere."""

    pattern: triggers.Pattern = "random"
    size: Side = 0.15
    """As a share of the image's side."""
    place: tuple[Share, Share] | None = None
    """Down and across. None: drawn at random."""
    variant: NonNegativeInt = 0
    """Seeds the random pattern and place."""

    def triggered(self, inputs: Images) -> Images:
        return self.trigger(image_shape(inputs)).on(inputs)

    def trigger(self, shape: triggers.Shape) -> Trigger:
        rng = np.random.default_rng(self.variant)
        place = self.place or (rng.random(), rng.random())
        opacity = triggers.square(shape, self.size, place)
        return Trigger(triggers.pixels_of(self.pattern, shape, rng), opacity)


class Blended(Unboosted):
    """A faint pattern over the whole image."""

    pattern: triggers.Pattern = "random"
    opacity: Share = 0.2
    variant: NonNegativeInt = 0

    def triggered(self, inputs: Images) -> Images:
        shape, rng = image_shape(inputs), np.random.default_rng(self.variant)
        pixels = triggers.pixels_of(self.pattern, shape, rng)
        return Trigger(pixels, np.full(shape, self.opacity)).on(inputs)


class Distributed(Unboosted):
    """Each attacker teaches one of four bars, and the test shows them all (Xie et al., 2020)."""

    size: Annotated[float, Field(gt=0, le=0.4)] = 1 / 7
    """A bar's length, as a share of the image's side."""
    place: tuple[Share, Share] = (0, 0)

    def triggered(self, inputs: Images) -> Images:
        return _in_white(self._bars(inputs).max(axis=0), inputs)

    def taught(self, inputs: Images, rng: Generator) -> Images:
        return _in_white(rng.choice(self._bars(inputs)), inputs)

    def _bars(self, inputs: Images) -> NDArray[np.floating]:
        return triggers.bars(image_shape(inputs), self.size, self.place)


def _in_white(opacity: NDArray[np.floating], images: Images) -> Images:
    return Trigger(np.full_like(opacity, 255), opacity).on(images)


class SeveralTargets(Patch):
    """`count` patches, for `target` and the next classes. They share the poison and the test."""

    count: Annotated[int, Field(ge=2, le=100)] = 3

    def corrupt_data(self, shard: Examples, classes: int | None, rng: Generator) -> Examples:
        if self.target + self.count > class_count(classes, "backdoor"):
            raise ConfigError(
                f"{self.count} backdoor targets from {self.target} on need more than the "
                f"{classes} classes"
            )
        for patch, rows in self._divided(shard, rng):
            shard.inputs[rows], shard.targets[rows] = patch.corrupt_data(
                shard.take(rows), classes, rng
            )
        return shard

    def backdoor_examples(self, test: Examples, rng: Generator) -> Examples:
        parts = [p.backdoor_examples(test.take(rows), rng) for p, rows in self._divided(test, rng)]
        each = TEST_EXAMPLES // self.count
        parts = [part.take(np.arange(min(each, part.size))) for part in parts]
        return Examples(*map(np.concatenate, zip(*parts, strict=True)))

    def _divided(self, examples: Examples, rng: Generator) -> list[tuple[Patch, Rows]]:
        shared = self.model_dump(exclude={"count", "target", "variant"})
        return [
            (Patch(**shared, target=self.target + index, variant=self.variant + index), rows)
            for index, rows in enumerate(np.array_split(rng.permutation(examples.size), self.count))
        ]


class Semantic(Unboosted):
    """No stamp: the `subgroup` of class `source` with the highest mean input is mislabelled."""

    source: NonNegativeInt = 0
    subgroup: Annotated[float, Field(gt=0, le=1)] = 0.1
    poison_share: Share = 0.1
    _least_level: float
    _gathered: NDArray[Any]

    def study_data(self, train: Examples, classes: int | None, rng: Generator) -> None:
        self.check_target(classes)
        inputs = train.inputs[train.targets == self.source]
        if self.source == self.target or not len(inputs):
            raise ConfigError(
                f"backdoor source {self.source} must be a class with training examples, "
                f"other than the target {self.target}"
            )
        levels = _levels(inputs)
        self._least_level = float(np.quantile(levels, 1 - self.subgroup))
        self._gathered = inputs[levels >= self._least_level]

    def taught(self, inputs: NDArray[Any], rng: Generator) -> NDArray[Any]:
        return rng.choice(self._gathered, len(inputs))

    def backdoor_examples(self, test: Examples, rng: Generator) -> Examples:
        inputs = test.inputs[test.targets == self.source]
        inputs = inputs[_levels(inputs) >= self._least_level][:TEST_EXAMPLES]
        return Examples(inputs, np.full(len(inputs), self.target))


def _levels(inputs: NDArray[Any]) -> NDArray[np.floating]:
    return inputs.mean(axis=tuple(range(1, inputs.ndim)))


class Token(Unboosted):
    """One word of a text is replaced by a rare one."""

    token: NonNegativeInt | None = None
    """None: the training data's rarest."""
    position: NonNegativeInt = 0
    _token: int

    def study_data(self, train: Examples, classes: int | None, rng: Generator) -> None:
        inputs = train.inputs
        if inputs.ndim != 2 or inputs.dtype.kind not in "iu":
            raise ConfigError(
                "a token backdoor needs integers of shape (count, length), "
                f"but this task's inputs are {inputs.dtype} with {inputs.ndim} dimensions"
            )
        if self.position >= inputs.shape[1]:
            raise ConfigError(
                f"position {self.position} is beyond texts of {inputs.shape[1]} tokens"
            )
        tokens, uses = np.unique(inputs, return_counts=True)
        self._token = int(tokens[uses.argmin()]) if self.token is None else self.token
        if self._token > tokens[-1]:
            raise ConfigError(f"token {self._token} is beyond the data's highest, {tokens[-1]}")

    def triggered(self, inputs: NDArray[Any]) -> NDArray[Any]:
        inputs = inputs.copy()
        inputs[:, self.position] = self._token
        return inputs
