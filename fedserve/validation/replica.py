"""A private copy of a task's model, into which flat vectors are loaded."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedserve.kernels.base import Backend, Vector
from fedserve.tensors.layout import Layout
from fedserve.tensors.named import load_into, named_tensors
from fedserve.tensors.state import ModelState


class Replica:
    def __init__(self, model: Any, layout: Layout, backend: Backend, *, move: bool = True) -> None:
        self.is_module = not isinstance(model, Mapping)
        self.model = copy.deepcopy(model)
        if self.is_module:
            self.model.to(backend.name if move else None).eval()
        self.layout = layout
        self.backend = backend
        self._state: ModelState | None = None

    def follow(self, state: ModelState) -> None:
        """Takes from `state` what flat vectors do not carry."""
        tensors = state.tensors()
        known = self._state is not None and self._state.frozen is state.frozen
        specs = [spec for spec, _ in self.layout.integers] + ([] if known else self.layout.frozen)
        load_into(self.model, {name: tensors[name] for spec in specs for name in spec.names})
        self._state = state

    def restore(self) -> None:
        """Undoes what training did to those tensors."""
        state, self._state = self._state, None
        if state is not None:
            self.follow(state)

    def load(self, vector: Vector) -> None:
        if self.is_module:
            flat, tensors = self.backend.to_torch(vector), named_tensors(self.model)
        else:
            flat = self.backend.to_host(vector)
        doubles = {} if self._state is None else self._state.doubles
        from_host = {}
        for spec, span in self.layout.floats:
            values = flat[span].reshape(spec.shape)
            if spec.name in doubles:  # add back what float32 rounds off the master copy
                master = doubles[spec.name]
                exact = self.backend.to_host(vector[span]) + (master - master.astype(np.float32))
                from_host.update(dict.fromkeys(spec.names, exact.reshape(spec.shape)))
            elif self.is_module:
                for name in spec.names:
                    tensors[name].detach().copy_(values)
            else:
                from_host.update(dict.fromkeys(spec.names, values))
        if from_host:
            with np.errstate(over="ignore"):
                load_into(self.model, from_host)
