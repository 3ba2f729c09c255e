"""Backdoors of honest length that adapt to each round's model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import nn

from fedserve.tasks.dataset import Examples
from fedserve.validation.copying import private_copy
from fedserve.validation.metric import plain_outputs
from fedserve_lab.attacks.triggers import Shape, Trigger, image_shape
from fedserve_lab.attacks.unboosted import Patch
from fedserve_lab.settings import Count, Share

_KNOWN_IMAGES, _BATCH = 512, 32
_PIXEL_STEP = 8
_UNLEARNING_STEPS, _UNLEARNING_RATE = 5, 0.05


class Neurotoxin(Patch):
    """Keeps off the weights that honest training moves most, to last (Zhang et al., 2022)."""

    spared: Share = 0.01
    _last: NDArray[np.float32] | None = None
    _is_spared: NDArray[np.bool_] | None = None

    def study_model(self, model: nn.Module, rng: Generator) -> None:
        now = torch.cat([each.detach().reshape(-1).float() for each in _trained(model)]).numpy()
        if self._last is not None and (moved := np.abs(now - self._last)).any():
            self._is_spared = moved > np.quantile(moved, 1 - self.spared)
        self._last = now

    @contextmanager
    def while_training(self, model: nn.Module) -> Iterator[None]:
        parameters = _trained(model)
        with ExitStack() as hooks:
            if self._is_spared is not None:
                masks = torch.tensor(self._is_spared).split([each.numel() for each in parameters])
                for parameter, mask in zip(parameters, masks, strict=True):
                    zero = partial(torch.masked_fill, mask=mask.view(parameter.shape), value=0)
                    hooks.enter_context(parameter.register_hook(zero))
            yield


def _trained(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


class Optimised(Patch):
    """Tunes its patch to the model, and to a copy that has unlearned it (A3FL: Zhang et al., 2023).

    The model must also take its pixels as floats.
    """

    steps: Count = 20
    _known: Examples
    _tuned: Trigger

    def study_data(self, train: Examples, classes: int | None, rng: Generator) -> None:
        self.check_target(classes)
        self._known = train.take(self.victims(train, _KNOWN_IMAGES, rng))
        self._tuned = super().trigger(image_shape(train.inputs))

    def trigger(self, shape: Shape) -> Trigger:
        return self._tuned

    def study_model(self, model: nn.Module, rng: Generator) -> None:
        pixels, opacity = (torch.tensor(part, dtype=torch.float32) for part in self._tuned)

        def loss(network: nn.Module, is_truthful: bool) -> torch.Tensor:
            batch = self._known.take(rng.integers(self._known.size, size=_BATCH))
            images, labels = map(torch.tensor, batch)
            outputs = plain_outputs(network(images.float().lerp(pixels, opacity)))
            wanted = labels if is_truthful else torch.full_like(labels, self.target)
            return nn.functional.cross_entropy(outputs, wanted)

        hardened = private_copy(model)
        optimiser = torch.optim.SGD(_trained(hardened), _UNLEARNING_RATE)
        for _ in range(_UNLEARNING_STEPS):
            optimiser.zero_grad()
            loss(hardened, is_truthful=True).backward()
            optimiser.step()
        for _ in range(self.steps):
            pixels.requires_grad_()
            both = loss(model, is_truthful=False) + loss(hardened, is_truthful=False)
            [slope] = torch.autograd.grad(both, pixels)
            pixels = (pixels.detach() - _PIXEL_STEP * slope.nan_to_num().sign()).clamp(0, 255)
        self._tuned = Trigger(pixels.numpy(), opacity.numpy())
