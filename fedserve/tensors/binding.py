"""A model of any kind, checked against a layout."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedserve.errors import ConfigError, UpdateRefused
from fedserve.tensors.arrays import memory_of, same_arrays
from fedserve.tensors.frameworks import is_positional
from fedserve.tensors.frameworks.base import Tensors
from fedserve.tensors.layout import Layout
from fedserve.tensors.named import load_into, named_tensors, named_traits


def positional_order(layout: Layout, declared: Sequence[str]) -> Sequence[str]:
    """The layout's names in the order of its model. A weights file has that only in its names."""
    if declared:
        return declared
    positions = {name: name.partition(".")[0] for spec in layout.specs for name in spec.names}
    if len(set(filter(str.isdecimal, positions.values()))) < len(positions):
        raise ConfigError(
            "the weights file does not say in which order its tensors go; "
            'name them "0", "1" and so on, use a dict, or for Flower pass names='
        )
    return sorted(positions, key=lambda name: int(positions[name]))


class Binding:
    """Raises `UpdateRefused`, naming the tensor, if the model does not fit."""

    def __init__(self, model: Any, layout: Layout, declared_order: Sequence[str] = ()) -> None:
        self.model, self.layout = model, layout
        own = named_tensors(model)
        self._renamed: dict[str, str] = {}
        if is_positional(model) and not own.keys() <= {*layout.names, *declared_order}:
            order = positional_order(layout, declared_order)
            if len(order) != len(own):
                raise UpdateRefused(
                    f"the model has {len(own)} arrays, but the run's model has {len(order)}"
                )
            self._renamed = dict(zip(own, order, strict=True))
        tensors = self.tensors()
        layout.match(tensors, layout.specs)
        traits = {self._renamed.get(name, name): x for name, x in named_traits(model).items()}
        homes = {name: trait.home for name, trait in traits.items() if trait.home}
        for spec in layout.exchanged:
            if len({homes[name] for name in spec.names if name in homes}) > 1:
                raise UpdateRefused(
                    f"{spec.names[0]!r} and {spec.names[1]!r} are one tensor in the run's model, "
                    "but two in this one; tie them"
                )
        first: dict[object, str] = {}
        self._tied = [
            (twin, name)
            for name, tensor in tensors.items()
            if (twin := first.setdefault(homes.get(name) or memory_of(tensor), name)) != name
        ]

    def tensors(self) -> Tensors:
        own = named_tensors(self.model)
        return {self._renamed.get(k, k): v for k, v in own.items()} if self._renamed else own

    def load(self, values: Mapping[str, Any]) -> None:
        for first, second in self._tied:
            pair = [values[name] for name in (first, second) if name in values]
            if len(pair) == 2 and pair[0] is not pair[1] and not same_arrays(*pair):
                raise UpdateRefused(
                    f"{first!r} and {second!r} are one tensor in this model, but differ in the "
                    "run's; untie them, or list them under the run's `tied`"
                )
        if self._renamed:
            values = {own: values[name] for own, name in self._renamed.items() if name in values}
        load_into(self.model, values)
