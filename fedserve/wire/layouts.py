"""A layout as protobuf messages, and back."""

from collections.abc import Iterable, Sequence
from typing import cast

from fedserve.tensors.layout import Layout, Role, TensorSpec
from fedserve.wire.federation_pb2 import Tensor


def to_messages(layout: Layout) -> list[Tensor]:
    return [Tensor(**row) for row in layout.to_json()]


def from_messages(tensors: Iterable[Tensor], local: Sequence[str] = ()) -> Layout:
    specs = (
        TensorSpec(row.name, tuple(row.shape), row.dtype, cast(Role, row.role), tuple(row.aliases))
        for row in tensors
    )
    return Layout(specs, local)
