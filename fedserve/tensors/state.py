"""The server's copy of the model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from types import ModuleType
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedserve.tensors.arrays import FLOAT_DTYPES, INTEGER_DTYPES, as_numpy, real_values
from fedserve.tensors.layout import Layout, TensorSpec
from fedserve.tensors.named import named_tensors

Arrays = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class ModelState:
    """Never changed in place: each round makes a new one.

    Within a round on a card, `floats` and `doubles` are CuPy's arrays, and `xp` is CuPy.
    """

    layout: Layout
    floats: NDArray[np.float32]
    """Parameters, then buffers. It is the master copy of half-precision tensors."""
    doubles: Arrays
    """The master copy of float64 tensors, which `floats` holds rounded."""
    integers: NDArray[np.int64]
    frozen: Arrays

    @classmethod
    def of(cls, model: Any, layout: Layout) -> Self:
        tensors = {name: as_numpy(value) for name, value in named_tensors(model).items()}
        floats = np.empty(layout.float_count, np.float32)
        integers = np.empty(layout.integer_count, np.int64)
        for flat, spans in ((floats, layout.floats), (integers, layout.integers)):
            for spec, span in spans:
                flat[span] = real_values(tensors[spec.name]).reshape(-1)
        doubles = {
            spec.name: real_values(tensors[spec.name]).flatten()
            for spec, _ in layout.floats
            if spec.real_dtype == "float64"
        }
        frozen = {spec.name: tensors[spec.name].copy() for spec in layout.frozen}
        return cls(layout, floats, doubles, integers, frozen)

    def tensors(self) -> dict[str, NDArray[Any]]:
        """Every tensor in its own dtype, under every name it has. Views where possible."""
        tensors = {}
        for flat, spans in (
            (self.floats, self.layout.floats),
            (self.integers, self.layout.integers),
        ):
            for spec, span in spans:
                with np.errstate(over="ignore"):
                    tensor = spec.shaped(self.doubles.get(spec.name, flat[span]))
                tensors.update(dict.fromkeys(spec.names, tensor))
        for spec in self.layout.frozen:
            tensors.update(dict.fromkeys(spec.names, self.frozen[spec.name]))
        return tensors

    def stepped(self, step: NDArray[np.float32], xp: ModuleType = np) -> Self:
        """The model after adding `step`. A variance that would go negative keeps its value."""
        doubles = {}
        with np.errstate(over="ignore", invalid="ignore"):
            floats = self.floats + step
            for spec, span in self.layout.floats:
                if spec.real_dtype == "float64":
                    before = self.doubles[spec.name]
                    after = doubles[spec.name] = before + step[span]
                elif spec.is_variance:
                    before, after = self.floats[span], floats[span]
                if spec.is_variance:
                    xp.copyto(after, before, where=after < 0)
                if spec.real_dtype == "float64":
                    floats[span] = after
        return replace(self, floats=floats, doubles=doubles)

    def with_integers(self, values: NDArray[np.int64], specs: Collection[TensorSpec]) -> Self:
        """Takes these tensors from `values`. A count of batches is never made negative."""
        integers, wanted = self.integers.copy(), set(specs)
        for spec, span in self.layout.integers:
            if spec in wanted and not (spec.counts_batches and (values[span] < 0).any()):
                integers[span] = values[span]
        return replace(self, integers=integers)

    def non_finite_tensor(self, xp: ModuleType = np) -> str | None:
        """The first trained tensor that is not finite, in its master copy or in its own dtype."""
        tensors, runs = [(spec, span) for spec, span in self.layout.floats if spec.size], []
        for _, alike in groupby(tensors, lambda tensor: tensor[0].real_dtype):
            specs, spans = zip(*alike, strict=True)
            runs.append((specs[0], slice(spans[0].start, spans[-1].stop)))
        return self._first_non_finite(runs, xp) and self._first_non_finite(tensors, xp)

    def _first_non_finite(
        self, parts: Sequence[tuple[TensorSpec, slice]], xp: ModuleType
    ) -> str | None:
        """Waits for a card once, however many parts there are."""
        ends = [
            end for _, span in parts for end in (self.floats[span].min(), self.floats[span].max())
        ]
        extremes = np.array(xp.stack(ends).tolist() if ends else [], np.float32).reshape(-1, 2)
        with np.errstate(over="ignore", invalid="ignore"):
            for (spec, _), pair in zip(parts, extremes, strict=True):
                if not np.isfinite(pair.astype(spec.real_dtype)).all():
                    return spec.name
        return None

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """What changes from round to round."""
        doubles = {f"float64/{name}": values for name, values in self.doubles.items()}
        return {"floats": self.floats, "integers": self.integers, **doubles}

    def frozen_arrays(self) -> dict[str, NDArray[Any]]:
        """What never changes. A dtype that not every release of safetensors reads goes as bytes."""
        return {
            name: x if x.dtype.name in FLOAT_DTYPES + INTEGER_DTYPES else x.reshape(-1).view("u1")
            for name, x in self.frozen.items()
        }

    @classmethod
    def from_arrays(cls, layout: Layout, arrays: Arrays, frozen: Arrays) -> Self:
        doubles = {
            spec.name: arrays[f"float64/{spec.name}"]
            for spec, _ in layout.floats
            if spec.real_dtype == "float64"
        }
        frozen = {s.name: frozen[s.name].view(s.dtype).reshape(s.shape) for s in layout.frozen}
        return cls(layout, arrays["floats"], doubles, arrays["integers"], frozen)
