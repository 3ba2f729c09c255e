"""What fedserve needs of a kind of model."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, Protocol

from fedserve.tensors.layout import Role

Tensors = dict[str, Any]


class Trait(NamedTuple):
    """What a model knows of one of its tensors."""

    role: Role
    home: Hashable | None = None
    """Equal for tied tensors. None if the model cannot tell."""


class Framework(Protocol):
    def read(self, model: Any) -> Tensors:
        """The model's tensors, by its own keys and in its own order; copies only if need be."""

    def write(self, model: Any, tensors: Tensors, values: Mapping[str, Any]) -> None:
        """Gives the model `values` for some of the `tensors` that have just been read."""

    def traits(self, model: Any, tensors: Tensors) -> dict[str, Trait]:
        """For those of the tensors that it knows anything of."""
