"""Tensors that clients can download."""

from collections.abc import Sequence
from functools import cached_property

from fedserve.engine.state import Blocks
from fedserve.errors import NotOnOffer
from fedserve.tensors.layout import TensorSpec
from fedserve.tensors.state import Arrays, ModelState
from fedserve.wire.chunks import as_bytes, download_hash


class Downloadable:
    """Views of the tensors, hashed once for all clients.

    Each download frames its own chunks. That costs no more than keeping a framed copy of the
    model, because gRPC then copies each chunk from the cache instead of from memory.
    """

    def __init__(self, specs: Sequence[TensorSpec], tensors: Arrays) -> None:
        self.parts = [as_bytes(tensors[spec.name]) for spec in specs]
        self.hash = download_hash(self.parts)


class OfferedModel(Downloadable):
    """With its latest quantised steps, each after the hash of the model that it was added to."""

    def __init__(self, model: ModelState, steps: Sequence[tuple[str, Blocks]] = ()) -> None:
        super().__init__(model.layout.exchanged, model.tensors())
        self._model, self._steps = model, steps

    def followed_by(self, model: ModelState, step: Blocks | None) -> "OfferedModel":
        """Keeps as many steps as are less to fetch than the parameters in float32."""
        if step is None or not (kept := (4 * model.layout.parameter_count) // max(1, len(step))):
            return OfferedModel(model)
        return OfferedModel(model, [*self._steps, (self.hash, step)][-kept:])

    @cached_property
    def wide(self) -> list[memoryview]:
        layout, floats = self._model.layout, self._model.floats
        spans = dict(layout.floats)
        return [
            part if wide is spec else as_bytes(floats[spans[spec]])
            for part, spec, wide in zip(self.parts, layout.exchanged, layout.wide, strict=True)
        ]

    def since(self, hash_: str) -> list[memoryview]:
        """For a client that holds that model: all but the parameters, and then their steps."""
        earlier = [*(start for start, _ in self._steps), self.hash]
        if hash_ not in earlier:
            raise NotOnOffer("the steps since that model are not on offer")
        specs = self._model.layout.exchanged
        exact = [x for x, spec in zip(self.parts, specs, strict=True) if spec.role != "parameter"]
        return [*exact, *(as_bytes(step) for _, step in self._steps[earlier.index(hash_) :])]
