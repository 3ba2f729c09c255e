"""Which tensors a model has, and where each lies in an update and in a download."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from fedserve.errors import UpdateRefused
from fedserve.tensors.arrays import (
    COMPLEX_PARTS,
    FLOAT_DTYPES,
    INTEGER_DTYPES,
    dtype_name,
    is_lazy,
    memory_of,
)

Role = Literal["parameter", "buffer", "integer", "frozen"]
ROLES: tuple[Role, ...] = ("parameter", "buffer", "integer", "frozen")
_STORED = ("name", "shape", "dtype", "role", "aliases")
_KINDS = {
    name: kind for kind in (FLOAT_DTYPES, tuple(COMPLEX_PARTS), INTEGER_DTYPES) for name in kind
}


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    dtype: str
    role: Role
    aliases: tuple[str, ...] = ()
    """Other names of the same, tied, tensor."""

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)

    @cached_property
    def size(self) -> int:
        """In a flat vector, where a complex number is two values."""
        return math.prod(self.shape) * (2 if self.dtype in COMPLEX_PARTS else 1)

    @cached_property
    def real_dtype(self) -> str:
        return COMPLEX_PARTS.get(self.dtype, self.dtype)

    @cached_property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.real_dtype).itemsize

    def shaped(self, flat: NDArray[Any]) -> NDArray[Any]:
        """The tensor in its own dtype and shape; a view where possible."""
        return flat.astype(self.real_dtype, copy=False).view(self.dtype).reshape(self.shape)

    @property
    def is_variance(self) -> bool:
        return self.role == "buffer" and self.name.endswith(("_var", "variance", ".var"))

    @property
    def counts_batches(self) -> bool:
        """BatchNorm's counter, which training divides by and evaluation never reads."""
        return self.role == "integer" and self.name.endswith("num_batches_tracked")


def _spans(specs: Iterable[TensorSpec]) -> Iterator[tuple[TensorSpec, slice]]:
    start = 0
    for spec in specs:
        yield spec, slice(start, start + spec.size)
        start += spec.size


class Layout:
    """Tensors ordered by role, then by name, so that a model's key order never matters."""

    def __init__(self, specs: Iterable[TensorSpec], local: Sequence[str] = ()) -> None:
        self.local = tuple(local)
        """Patterns for the tensors that each site keeps to itself, which have no specs."""
        self.specs = sorted(specs, key=lambda spec: (ROLES.index(spec.role), spec.name))
        self.exchanged = self._with_role("parameter", "buffer", "integer")
        self.frozen = self._with_role("frozen")
        self.floats = list(_spans(self._with_role("parameter", "buffer")))
        """Each float tensor, and its place in a flat vector."""
        self.integers = list(_spans(self._with_role("integer")))
        self.float_count = sum(spec.size for spec, _ in self.floats)
        self.integer_count = sum(spec.size for spec, _ in self.integers)
        self.parameter_count = sum(spec.size for spec in self._with_role("parameter"))
        self.names = {name for spec in self.specs for name in spec.names}

    @cached_property
    def hash(self) -> str:
        return xxhash.xxh3_128_hexdigest(json.dumps(self.to_json()).encode())

    @cached_property
    def wide(self) -> list[TensorSpec]:
        """`exchanged`, with each parameter in the dtype that the server adds steps in."""
        return [
            replace(spec, dtype="float32")
            if spec.role == "parameter" and spec.dtype in ("float16", "bfloat16")
            else spec
            for spec in self.exchanged
        ]

    def is_local(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.local)

    def _with_role(self, *roles: Role) -> list[TensorSpec]:
        return [spec for spec in self.specs if spec.role in roles]

    def to_json(self) -> list[dict[str, Any]]:
        return [{key: getattr(spec, key) for key in _STORED} for spec in self.specs]

    @classmethod
    def from_json(cls, rows: Iterable[Mapping[str, Any]]) -> Self:
        return cls(
            TensorSpec(
                row["name"], tuple(row["shape"]), row["dtype"], row["role"], tuple(row["aliases"])
            )
            for row in rows
        )

    def name_at(self, column: int) -> str:
        return next(spec.name for spec, span in self.floats if column < span.stop)

    def check_values(self, non_finite_column: int | None, integers: NDArray[np.int64]) -> None:
        """Raises `UpdateRefused`, naming the tensor, for a value that the model cannot hold."""
        if non_finite_column is not None:
            name = self.name_at(non_finite_column)
            raise UpdateRefused(f"{name!r} holds NaN or infinity", "values")
        for spec, span in self.integers:
            if (integers[span].astype(spec.dtype) != integers[span]).any():
                raise UpdateRefused(f"{spec.name!r} holds a value beyond {spec.dtype}", "values")

    def match(self, tensors: Mapping[str, Any], specs: Iterable[TensorSpec]) -> dict[str, Any]:
        """A client's tensors for `specs`; raises `UpdateRefused` if they do not fit."""
        if unknown := [name for name in tensors.keys() - self.names if not self.is_local(name)]:
            self._check_tied_to_known(sorted(unknown), tensors)
        matched = {}
        for spec in specs:
            present = [name for name in spec.names if name in tensors]
            if not present and spec.role != "frozen":
                raise UpdateRefused(f"the model lacks {spec.name!r}, of shape {spec.shape}")
            for name in present:
                _check_fit(name, tensors[name], spec)
            if present:
                matched[spec.name] = tensors[present[0]]
        return matched

    def _check_tied_to_known(self, unknown: list[str], tensors: Mapping[str, Any]) -> None:
        """A weights file has only one of a tied tensor's names."""
        known = {memory_of(tensors[name]) for name in self.names & tensors.keys()}
        if extra := [name for name in unknown if memory_of(tensors[name]) not in known]:
            missing = [
                spec.name for spec in self.exchanged if tensors.keys().isdisjoint(spec.names)
            ]
            lacks = f", and lacks {missing[0]!r}" if missing else ""
            raise UpdateRefused(f"the model has {extra[0]!r}, which the run's model has not{lacks}")


def _check_fit(name: str, tensor: Any, spec: TensorSpec) -> None:
    if not is_lazy(tensor) and tuple(tensor.shape) != spec.shape:
        raise UpdateRefused(
            f"{name!r} has shape {tuple(tensor.shape)}, but the run's model has {spec.shape}"
        )
    dtype = dtype_name(tensor)
    if _kind(dtype) != _kind(spec.dtype) or (spec.role != "frozen" and dtype not in _KINDS):
        raise UpdateRefused(f"{name!r} is {dtype}, but the run's model has {spec.dtype}")


def _kind(dtype: str) -> object:
    return FLOAT_DTYPES if dtype.startswith("float8") else _KINDS.get(dtype, dtype)


def unpack(specs: Sequence[TensorSpec], payload: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
    """Views of the tensors in a download, under every name that they have."""
    tensors, start = {}, 0
    for spec in specs:
        view = payload[start : start + spec.nbytes].view(spec.dtype).reshape(spec.shape)
        tensors.update(dict.fromkeys(spec.names, view))
        start += spec.nbytes
    return tensors
