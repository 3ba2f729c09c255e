"""The held-out examples: in batches, on the back end's device."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedserve.errors import ConfigError, FedserveError
from fedserve.names import error_line
from fedserve.tensors.arrays import as_torch
from fedserve.tensors.layout import Layout
from fedserve.tensors.nests import mapped
from fedserve.validation.batches import Batch, nbytes, tensors_in
from fedserve.validation.sources import Rows, source_of

# On a CPU, a batch whose activations stay in cache is nearly three times as fast as one of 1,000.
_CPU_BATCH = 64
_GPU_BATCH = 512
_BATCH_BYTES = 64 << 20
MOST_BYTES_HELD = 256 << 20


class HeldOutData:
    """Reads every example once at start, so that none can fail for the first time in a round."""

    def __init__(self, validation: Any, layout: Layout, device: str) -> None:
        self._device = device
        # NumPy's default type is no choice, unless the model uses it too.
        self._narrows = all(spec.real_dtype != "float64" for spec in layout.specs)
        self.holds_non_finite = False
        self.target_range: tuple[int, int] | None = None
        """If each target is one integer."""
        try:
            self._source = source_of(validation, self._prepared)
            self.size = self._source.size
            if not self.size:
                raise ConfigError("`validation` has 0 inputs and 0 targets")
            example_bytes = max(1, nbytes(*self._source.take(slice(1))))
            usual = _CPU_BATCH if device == "cpu" else _GPU_BATCH
            self.batch_size = self._source.batch_size or max(
                1, min(usual, _BATCH_BYTES // example_bytes)
            )
            self.most_at_once = (
                None if self._source.in_memory else max(2, MOST_BYTES_HELD // example_bytes)
            )
            self.strata = self._survey()
        except FedserveError:
            raise
        except Exception as error:
            raise ConfigError(
                f"`validation` cannot be read: {error_line(error)}. It must be (inputs, targets), "
                "or a Dataset or DataLoader that gives such"
            ) from error

    def take(self, rows: Rows) -> Batch:
        size = len(range(self.size)[rows]) if isinstance(rows, slice) else len(rows)
        return Batch(*self._source.take(rows), size)

    def batches(self, indices: NDArray[np.intp] | None = None) -> Iterator[Batch]:
        if whole := self._source.whole:  # a small model's batch costs little more than its slicing
            rows = None if indices is None else torch.as_tensor(indices, device=self._device)
            if rows is None or len(rows) * nbytes(*whole) <= _BATCH_BYTES * self.size:
                parts = [x if rows is None else x.index_select(0, rows) for x in whole]
                if 0 < len(parts[1]) <= self.batch_size:
                    yield Batch(parts[0], parts[1], len(parts[1]))
                    return
                pairs = zip(*(part.split(self.batch_size) for part in parts), strict=True)
                yield from (Batch(inputs, targets, targets.shape[0]) for inputs, targets in pairs)
                return
        for start in range(0, self.size if indices is None else len(indices), self.batch_size):
            span = slice(start, start + self.batch_size)
            yield self.take(span if indices is None else indices[span])

    def _prepared(self, inputs: Any, targets: Any) -> tuple[Any, Any]:
        def ready(path: tuple[Any, ...], leaf: Any) -> Any:
            if isinstance(leaf, np.ndarray) and type(leaf) is not np.memmap:
                leaf = as_torch(leaf)
            if not isinstance(leaf, torch.Tensor):
                return leaf
            if self._narrows and leaf.dtype == torch.float64:
                leaf = leaf.float()
            is_count = not (
                leaf.is_floating_point() or leaf.is_complex() or leaf.dtype == torch.bool
            )
            return (leaf.long() if path[0] == 1 and is_count else leaf).to(self._device)

        return mapped(ready, (inputs, targets))

    def _survey(self) -> NDArray[np.intp]:
        """Each example's class or, for other targets, which half of their range it is in."""
        levels, are_classes = [], True
        for batch in [self.take(slice(None))] if self._source.in_memory else self.batches():
            if not self.holds_non_finite:
                dense = [x for x in tensors_in(batch[:2]) if x.is_floating_point() and x.numel()]
                self.holds_non_finite = any(not x.sum().isfinite() for x in dense)
            first = next(iter(tensors_in(batch.targets)), None)
            if first is None or first.shape[:1] != (batch.size,) or not first.numel():
                first = torch.zeros(batch.size)
            values = first.reshape(batch.size, -1)
            are_classes &= values.shape[1] == 1 and not _is_continuous(values)
            levels.append(values[:, 0] if are_classes else values.real.float().nanmean(1))
        level = torch.cat([part if are_classes else part.float() for part in levels])
        if not are_classes:
            return (level > level.nanmean()).cpu().numpy().astype(np.intp)
        self.target_range = int(level.min()), int(level.max())
        return level.cpu().numpy().astype(np.intp)


def _is_continuous(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
