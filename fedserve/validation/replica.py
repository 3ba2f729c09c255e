"""A private copy of a task's model, into which flat vectors are loaded."""

from typing import Any

import numpy as np

from fedserve.kernels.base import Backend, Vector
from fedserve.tensors.arrays import as_numpy
from fedserve.tensors.frameworks import is_torch_module
from fedserve.tensors.layout import Layout
from fedserve.tensors.named import load_into
from fedserve.tensors.state import ModelState
from fedserve.validation.copying import private_copy
from fedserve.validation.local import local_tensors

_SMALL_BYTES = 64 << 10


class Replica:
    def __init__(self, model: Any, layout: Layout, backend: Backend, *, move: bool = True) -> None:
        self.is_module = is_torch_module(model)
        self.model = private_copy(model)
        if self.is_module and move:
            self.model.to(backend.name)
        self.set_to_evaluate()
        self.layout = layout
        self.backend = backend
        self._state: ModelState | None = None
        self._volatile: dict[str, Any] = {}
        """What a forward pass may change besides the floats, such as counters and observers."""
        self.local: dict[str, Any] = {}
        """What stands in for the sites' own tensors."""
        self.keep_local()

    def keep_local(self) -> None:
        """Every later load starts from the local tensors as they are now."""
        self.local = {
            k: as_numpy(x).copy() for k, x in local_tensors(self.model, self.layout).items()
        }

    def set_to_evaluate(self) -> None:
        if hasattr(self.model, "eval"):
            self.model.eval()

    def follow(self, state: ModelState) -> None:
        """Takes from `state` what flat vectors do not carry."""
        earlier, self._state = self._state, state
        self._volatile = {
            name: spec.shaped(state.integers[span])
            for spec, span in self.layout.integers
            for name in spec.names
        }
        self._volatile |= self._frozen(state, small=True)
        if earlier is None or earlier.frozen is not state.frozen:
            self.restore()

    def restore(self) -> None:
        """Undoes what training did to the frozen tensors."""
        if self._state and (large := self._frozen(self._state, small=False)):
            load_into(self.model, large)

    def _frozen(self, state: ModelState, small: bool) -> dict[str, Any]:
        specs = [spec for spec in self.layout.frozen if (spec.nbytes <= _SMALL_BYTES) == small]
        return {name: state.frozen[spec.name] for spec in specs for name in spec.names}

    def load(self, vector: Vector) -> None:
        for_model = self.backend.to_torch if self.is_module else self.backend.to_host
        flat = for_model(vector)
        values, doubles = self.local | self._volatile, self._state.doubles if self._state else {}
        with np.errstate(over="ignore"):
            for spec, span in self.layout.floats:
                if spec.name in doubles:  # add back what float32 rounds off the master copy
                    master = self.backend.xp.asarray(doubles[spec.name])
                    rounded_off = master - master.astype(np.float32)
                    tensor = for_model(spec.shaped(vector[span] + rounded_off))
                elif spec.dtype != spec.real_dtype:
                    tensor = spec.shaped(self.backend.to_host(vector[span]))
                else:
                    tensor = flat[span].reshape(spec.shape)
                values.update(dict.fromkeys(spec.names, tensor))
            load_into(self.model, values)
