"""A site's part in SCAFFOLD: after each step, one more against its drift from the others."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedserve.client.site_model import SiteModel
from fedserve.tensors import stepping
from fedserve.tensors.arrays import as_numpy, memory_of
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
        held = site.model.parameters() if is_torch_module(site.model) else site.tensors().values()
        self._trained = [tensor for tensor in held if getattr(tensor, "requires_grad", False)]
        self.stop = stepping.follow(self._trained, self.apply) if self._trained else lambda: None

    def apply(self, rate: float) -> None:
        self.step_sum += rate
        if not self._specs:
            return
        if self._in_place:
            import torch

            with torch.no_grad():
                torch._foreach_add_(*self._in_place, alpha=-rate)
            return
        moved = zip(self._specs, self._held(), self._parts, strict=True)
        values = {spec: as_numpy(own) - np.float32(rate) * part for spec, own, part in moved}
        self._site.load({name: x for spec, x in values.items() for name in spec.names})

    def _held(self) -> list[Any]:
        return list(self._site.layout.match(self._site.tensors(), self._specs).values())

    @cached_property
    def _in_place(self) -> tuple[list[Any], list[Any]] | None:
        """Torch's tensors and their corrections, unless the model shows only copies of them.

        They are paired at the first step, by when a trainer has moved the model to its device.
        """
        held = self._held()
        if not self._trained or not {*map(memory_of, held)} <= {*map(memory_of, self._trained)}:
            return None
        import torch

        return held, [torch.as_tensor(x).to(own) for x, own in zip(self._parts, held, strict=True)]


def _wide(dtype: str) -> type[np.generic]:
    return np.complex64 if dtype.startswith("complex") else np.float32
