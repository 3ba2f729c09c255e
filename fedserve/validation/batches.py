"""Batches, which are tensors or nests of them. A list may hold one entry for each example."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad

from fedserve.errors import ConfigError
from fedserve.tensors.arrays import as_torch, is_array
from fedserve.tensors.nests import leaves, mapped, opened

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
IGNORED_TARGET = -100  # by cross-entropy


class Batch(NamedTuple):
    inputs: Any
    targets: Any
    size: int


def tensors_in(nest: Any) -> list[torch.Tensor]:
    if isinstance(nest, torch.Tensor):
        return [nest]
    return [leaf for _, leaf in leaves(nest) if isinstance(leaf, torch.Tensor)]


def each_tensor(change: Any, nest: Any) -> Any:
    return mapped(lambda _, leaf: change(leaf) if isinstance(leaf, torch.Tensor) else leaf, nest)


def nbytes(*nests: Any) -> int:
    return sum(tensor.nbytes for nest in nests for tensor in tensors_in(nest))


def inputs_and_targets(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping) and (key := next((k for k in TARGET_KEYS if k in batch), None)):
        return {name: values for name, values in batch.items() if name != key}, batch[key]
    if isinstance(batch, list | tuple) and len(batch) > 1:
        return batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]
    raise ConfigError(
        "`validation` must be (inputs, targets), or a dict with the targets under one of "
        f"{', '.join(TARGET_KEYS)}; or a Dataset or DataLoader that gives such"
    )


def lists_examples(part: Any, size: int) -> bool:
    """Whether it is a list of a batch's examples, as texts or boxes are, and not of its fields."""
    if not isinstance(part, list | tuple) or len(part) != size:
        return False
    fields = [leaf for _, leaf in leaves(part) if is_array(leaf)]
    return not fields or any(leaf.shape[:1] != (size,) for leaf in fields)


def stacked(examples: Sequence[Any], filler: int | None = None) -> Any:
    """Like `default_collate`, but it pads a tokenizer's output, and keeps what is ragged."""
    first = examples[0]
    if isinstance(first, Mapping):
        pads = "attention_mask" in first
        return {
            key: stacked([each[key] for each in examples], filler_for(key) if pads else None)
            for key in first
        }
    if _is_numeric(first):
        if isinstance(first, Number):
            return torch.from_numpy(np.array(examples))
        rows = [x if isinstance(x, torch.Tensor) else as_torch(x) for x in examples]
        if len({row.shape for row in rows}) == 1:
            return torch.stack(rows)
        return rows if filler is None else _joined([row[None] for row in rows], filler)
    if isinstance(first, list | tuple) and all(len(each) == len(first) for each in examples):
        return tuple(stacked(field) for field in zip(*examples, strict=True))
    return list(examples)


def filler_for(key: object) -> int:
    return IGNORED_TARGET if key in TARGET_KEYS else 0


def _is_numeric(value: Any) -> bool:
    while isinstance(value, list) and value:
        value = value[0]
        if is_array(value) and value.ndim:
            return False
    return isinstance(value, Number) or (is_array(value) and not _is_text(value))


def _is_text(array: Any) -> bool:
    return getattr(array.dtype, "kind", "") in tuple("OSU")


def example_of(part: Any, index: int, size: int) -> Any:
    if is_array(part) and part.ndim:
        return part[index].clone() if isinstance(part, torch.Tensor) else part[index]
    if lists_examples(part, size):
        return part[index]
    if (node := opened(part)) is None:
        return part
    fields = {key: example_of(child, index, size) for key, child in node.children.items()}
    return fields if isinstance(part, Mapping) else tuple(fields.values())


def concatenated(parts: Sequence[Any], sizes: Sequence[int], filler: int) -> Any:
    """Batches as one. Integers are padded with `filler`, and a batch's scalar is averaged."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, torch.Tensor):
        if first.ndim == 0:
            return sum(part * size for part, size in zip(parts, sizes, strict=True)) / sum(sizes)
        return _joined(parts, 0 if first.is_floating_point() else filler)
    if all(map(lists_examples, parts, sizes)):
        return [example for part in parts for example in part]
    if (node := opened(first)) is None:
        return None  # such as a cache, which belongs to one batch
    fields = [(opened(part) or node).children for part in parts]
    return node.rebuild(
        {key: concatenated([each[key] for each in fields], sizes, filler) for key in node.children}
    )


def _joined(parts: Sequence[torch.Tensor], filler: int) -> torch.Tensor:
    if any(part.shape[1:] != parts[0].shape[1:] for part in parts):
        widest = np.max([part.shape[1:] for part in parts], axis=0)
        gaps = ((widest - part.shape[1:])[::-1] for part in parts)
        parts = [
            pad(part, [side for width in gap for side in (0, int(width))], value=filler)
            for part, gap in zip(parts, gaps, strict=True)
        ]
    return torch.cat(list(parts))
