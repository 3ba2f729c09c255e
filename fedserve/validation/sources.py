"""Validation data in each form that users have it, as examples that can be taken by number."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from fedserve.errors import ConfigError
from fedserve.tensors.arrays import as_torch, is_array
from fedserve.tensors.nests import leaves, mapped
from fedserve.validation.batches import (
    each_tensor,
    example_of,
    filler_for,
    inputs_and_targets,
    stacked,
)

MAX_STREAMED_EXAMPLES = 1_000_000
MAX_STREAMED_BYTES = 64 << 30

Rows = NDArray[np.intp] | slice
Prepare = Callable[[Any, Any], tuple[Any, Any]]
"""Gives inputs and targets the dtypes and the device that the model needs."""


class Source(Protocol):
    size: int
    in_memory: bool
    batch_size: int | None
    """If the user has chosen one."""
    whole: tuple[torch.Tensor, torch.Tensor] | None
    """If the data is just two tensors on the device."""

    def take(self, rows: Rows) -> tuple[Any, Any]: ...


def source_of(validation: Any, prepare: Prepare) -> Source:
    if isinstance(validation, DataLoader):
        return _from_loader(validation, prepare)
    if type(validation) is TensorDataset:  # a subclass may transform its examples
        return _Columns(*inputs_and_targets(validation.tensors), prepare)
    is_pair = isinstance(validation, tuple) or (
        isinstance(validation, list) and len(validation) == 2
    )
    if is_pair or isinstance(validation, Mapping) or is_array(validation):
        return _Columns(*inputs_and_targets(validation), prepare)
    if _is_indexed(validation):
        return _Examples(validation, range(len(validation)), stacked, None, prepare)
    if not isinstance(validation, Iterable):
        inputs_and_targets(None)  # raises, saying what it may be
    spool = _Spool(validation)
    return _Examples(spool, range(len(spool)), stacked, None, prepare)


def _is_indexed(dataset: Any) -> bool:
    indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return indexable and not isinstance(dataset, IterableDataset | str)


def _from_loader(loader: DataLoader[Any], prepare: Prepare) -> Source:
    """With its sampler's choice of examples, its way to collate them, and its batch size."""
    if loader.batch_sampler is None:  # the data set gives whole batches
        spool = _Spool(_unbatched(loader))
        return _Examples(spool, range(len(spool)), stacked, None, prepare)
    if not _is_indexed(loader.dataset):
        spool = _Spool(loader.dataset)  # type: ignore[arg-type]
        return _Examples(spool, range(len(spool)), loader.collate_fn, loader.batch_size, prepare)
    batches = [[key] for key in loader.sampler] if loader.batch_size else list(loader.batch_sampler)
    keys = sorted(int(key) if is_array(key) else key for batch in batches for key in batch)
    batch_size = loader.batch_size or max(map(len, batches), default=1)
    return _Examples(loader.dataset, keys, loader.collate_fn, batch_size, prepare)


def _unbatched(batches: Iterable[Any]) -> Iterator[Any]:
    for batch in batches:
        size = next(len(leaf) for _, leaf in leaves(batch) if is_array(leaf) and leaf.ndim)
        inputs, targets = inputs_and_targets(batch)
        for index in range(size):
            pair = example_of(inputs, index, size), example_of(targets, index, size)
            yield example_of(batch, index, size) if isinstance(batch, Mapping) else pair


class _Examples:
    """Read as they are needed, so a data set may be larger than memory."""

    in_memory = False
    whole: tuple[torch.Tensor, torch.Tensor] | None = None

    def __init__(
        self,
        dataset: Any,
        keys: Sequence[Any],
        collate: Callable[[list[Any]], Any],
        batch_size: int | None,
        prepare: Prepare,
    ) -> None:
        self._dataset, self._keys, self._collate, self._prepare = dataset, keys, collate, prepare
        self.size, self.batch_size = len(keys), batch_size

    def take(self, rows: Rows) -> tuple[Any, Any]:
        keys = list(self._keys[rows]) if isinstance(rows, slice) else [self._keys[i] for i in rows]
        together = getattr(self._dataset, "__getitems__", None)
        examples = together(keys) if together else [self._dataset[key] for key in keys]
        return self._prepare(*inputs_and_targets(self._collate(examples)))


class _Spool:
    """A stream's examples, read once into an unlinked file that only this process has written."""

    def __init__(self, examples: Iterable[Any]) -> None:
        self._file, self._ends = tempfile.TemporaryFile(), [0]  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for example in examples:
            # A view would be written with all of the tensor that it is cut from.
            pickle.dump(each_tensor(torch.clone, example), self._file)
            self._ends.append(self._file.tell())
            if len(self) > MAX_STREAMED_EXAMPLES or self._ends[-1] > MAX_STREAMED_BYTES:
                raise ConfigError(
                    f"`validation` is a stream of more than {MAX_STREAMED_EXAMPLES:,} examples or "
                    f"{MAX_STREAMED_BYTES >> 30} GiB; cut it short, or give an indexed Dataset"
                )
        self._file.flush()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Any:
        start, end = self._ends[index : index + 2]
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))


class _List:
    """One object for each example, such as a text. Nests take it for a leaf."""

    def __init__(self, examples: list[Any]) -> None:
        self.examples = examples

    def __len__(self) -> int:
        return len(self.examples)


class _Columns:
    """Whole tensors, or nests of them. They move to the device once, unless mapped from a file."""

    batch_size: int | None = None

    def __init__(self, inputs: Any, targets: Any, prepare: Prepare) -> None:
        targets = _column(targets, None, filler_for("labels") if _is_tokenised(inputs) else None)
        self.size = min((len(column) for _, column in leaves(targets)), default=0)
        self._columns = _column(inputs, self.size, None), targets
        columns = [column for _, column in leaves(self._columns)]
        if odd := [len(column) for column in columns if len(column) != self.size]:
            raise ConfigError(f"`validation` has {odd[0]} inputs and {self.size} targets")
        self.in_memory = not any(isinstance(column, np.memmap) for column in columns)
        self._prepare = prepare
        if self.in_memory:
            self._columns = prepare(*self._columns)
        are_tensors = all(isinstance(part, torch.Tensor) for part in self._columns)
        self.whole = self._columns if are_tensors else None
        self._is_ready = self.in_memory and not any(isinstance(x, _List) for x in columns)

    def take(self, rows: Rows) -> tuple[Any, Any]:
        taken = mapped(lambda _, column: _rows_of(column, rows), self._columns)
        return taken if self._is_ready else self._prepare(*taken)


def _is_tokenised(part: Any) -> bool:
    return isinstance(part, Mapping) and "attention_mask" in part


def _column(part: Any, size: int | None, filler: int | None) -> Any:
    if isinstance(part, torch.Tensor | np.memmap) and part.ndim:
        return part.detach() if isinstance(part, torch.Tensor) else part
    if isinstance(part, Mapping):
        pads = _is_tokenised(part)
        return {k: _column(v, size, filler_for(k) if pads else None) for k, v in part.items()}
    if (
        isinstance(part, Number | str)
        or not hasattr(part, "__len__")
        or getattr(part, "ndim", 1) < 1
    ):
        raise ConfigError(
            f"`validation` must be (inputs, targets), with one entry for each example; "
            f"it holds a single {type(part).__name__}"
        )
    if isinstance(part, list | tuple) and part:
        are_fields = all(isinstance(x, Mapping) or getattr(x, "ndim", 0) for x in part)
        if are_fields and (isinstance(part, tuple) or size not in (None, len(part))):
            return tuple(_column(field, size, None) for field in part)
        if isinstance(part[0], Mapping):
            return _List(list(part))
        rows = stacked([list(x) if isinstance(x, tuple) else x for x in part], filler)
        return rows if isinstance(rows, torch.Tensor) else _List(list(part))
    array = np.array(part)
    return _List(array.tolist()) if array.dtype.kind in "OSU" else as_torch(array)


def _rows_of(column: Any, rows: Rows) -> Any:
    if isinstance(column, _List):
        examples = column.examples
        return examples[rows] if isinstance(rows, slice) else [examples[row] for row in rows]
    if isinstance(column, np.memmap):
        return as_torch(np.array(column[rows]))
    if isinstance(rows, slice):
        return column[rows]
    return column.index_select(0, torch.as_tensor(rows, device=column.device))
