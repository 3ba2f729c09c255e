"""A site's part in SCAFFOLD: after each step, one more against its drift from the others."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedserve.client.site_model import SiteModel
from fedserve.tensors import stepping
from fedserve.tensors.arrays import as_numpy
from fedserve.tensors.frameworks import is_torch_module


class Correction:
    """Under plain SGD, that is the same as adding it to the gradient."""

    def __init__(self, site: SiteModel, flat: NDArray[np.float32]) -> None:
        self._site, self.step_sum = site, 0.0
        spans = [(spec, span) for spec, span in site.layout.floats if span.stop <= len(flat)]
        self._specs = [spec for spec, _ in spans] if flat.any() else []
        self._parts = [
            flat[span].view(_wide(spec.dtype)).reshape(spec.shape) for spec, span in spans
        ]
        self.stop: Callable[[], None] = lambda: None
        if is_torch_module(site.model):
            self.stop = stepping.follow(site.model.parameters(), self.apply)

    def apply(self, rate: float) -> None:
        self.step_sum += rate
        if not self._specs:
            return
        if is_torch_module(self._site.model):
            import torch

            with torch.no_grad():
                torch._foreach_add_(*self._torch_pairs, alpha=-rate)
            return
        held = self._site.layout.match(self._site.tensors(), self._specs)
        pairs = zip(self._specs, self._parts, strict=True)
        moved = {spec: as_numpy(held[spec.name]) - np.float32(rate) * part for spec, part in pairs}
        self._site.load({name: values for spec, values in moved.items() for name in spec.names})

    @cached_property
    def _torch_pairs(self) -> tuple[list[Any], list[Any]]:
        """Made at the first step, by when a trainer has moved the model to its device."""
        import torch

        held = list(self._site.layout.match(self._site.tensors(), self._specs).values())
        return held, [torch.as_tensor(x).to(own) for x, own in zip(self._parts, held, strict=True)]


def _wide(dtype: str) -> type[np.generic]:
    return np.complex64 if dtype.startswith("complex") else np.float32
