"""Turns a caller's state dicts, or other nests of arrays, into rows, and the results into one."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedserve.errors import ConfigError, NonFiniteRow
from fedserve.rules.base import Outcome
from fedserve.tensors.arrays import (
    INTEGER_DTYPES,
    as_numpy,
    dtype_name,
    is_torch,
    like,
    real_values,
    same_arrays,
)
from fedserve.tensors.frameworks.tree import key_of, read
from fedserve.tensors.named import named_tensors
from fedserve.tensors.nests import mapped

_WORTH_A_CALL = 1 << 15  # values; smaller tensors are quicker to copy together


def lower_median(rows: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """A value that some client sent, and an honest one's while most are honest."""
    return np.sort(rows, axis=0)[(len(rows) - 1) // 2]


def combine(
    models: Sequence[Any], apply_rule: Callable[[list[Any]], Outcome], by_coordinate: bool
) -> Outcome:
    """A rule that works `by_coordinate` reads each large tensor where it lies."""
    tensors = _matching(models)
    first = tensors[0]
    integers = [name for name in first if dtype_name(first[name]) in INTEGER_DTYPES]
    floats = sorted(name for name in first.keys() - integers if math.prod(first[name].shape))
    floats = [name for name in floats if not _is_shared_mask([each[name] for each in tensors])]
    if not floats:
        raise ConfigError("the models hold no floating-point values")
    large = [name for name in floats if by_coordinate and _size(first[name]) >= _WORTH_A_CALL]
    groups = [*([name] for name in large), sorted(set(floats) - set(large))]

    merged = dict(first)
    for names in filter(None, groups):
        wide = any(
            dtype_name(each[n]) in ("float64", "complex128") for each in tensors for n in names
        )
        try:
            outcome = apply_rule([_row([each[name] for name in names], wide) for each in tensors])
        except NonFiniteRow as error:
            name = next(name for name in names if not _is_finite(tensors[error.row][name]))
            raise ConfigError(f"{error}, in {name!r}") from None
        start, update = 0, outcome.update
        for name in names:
            assert update is not None
            merged[name] = _shaped(
                update[start : (start := start + _size(first[name]))], first[name]
            )
    trusted = [each for row, each in enumerate(tensors) if row not in outcome.excluded] or tensors
    for name in integers:
        merged[name] = lower_median([as_numpy(each[name]) for each in trusted])
    for name in merged:
        merged[name] = like(_widest([each[name] for each in tensors]), merged[name])
    by_key = dict(zip(read(models[0]), merged.values(), strict=True))
    outcome.update = mapped(lambda path, leaf: by_key.get(key_of(path), leaf), models[0])
    if hasattr(models[0], "_metadata"):  # layers' versions, which `load_state_dict` reads
        outcome.update._metadata = models[0]._metadata
    return outcome


def _matching(models: Sequence[Any]) -> list[dict[str, Any]]:
    tensors = list(map(named_tensors, models))
    for row, each in enumerate(tensors):
        if odd := sorted(each.keys() ^ tensors[0].keys()):
            raise ConfigError(f"only one of rows 0 and {row} has {odd[0]!r}")
        for name, tensor in each.items():
            if getattr(tensor.dtype, "kind", "") in tuple("OSUmM"):
                raise ConfigError(f"{name!r} in row {row} is {tensor.dtype}, not numbers")
            forms = [(tuple(x.shape), _kind(x)) for x in (tensor, tensors[0][name])]
            if forms[0] != forms[1]:
                raise ConfigError(
                    f"{name!r} is {dtype_name(tensor)}{forms[0][0]} in row {row}, "
                    f"but {dtype_name(tensors[0][name])}{forms[1][0]} in row 0"
                )
    return tensors


def _kind(tensor: Any) -> tuple[bool, bool]:
    return dtype_name(tensor) in INTEGER_DTYPES, "complex" in dtype_name(tensor)


def _size(tensor: Any) -> int:
    return math.prod(tensor.shape) * (2 if _kind(tensor)[1] else 1)


def _is_on_gpu(tensor: Any) -> bool:
    return is_torch(tensor) and tensor.is_cuda


def _is_finite(tensor: Any) -> bool:
    return bool((tensor.isfinite() if _is_on_gpu(tensor) else np.isfinite(as_numpy(tensor))).all())


def _is_shared_mask(tensors: Sequence[Any]) -> bool:
    """Infinities that every model has alike, as an attention mask does, are passed through."""
    ends = [as_numpy(x.reshape(-1)[:1] if _is_on_gpu(x) else x).flat[0] for x in tensors[:2]]
    if ends[0] != ends[-1] or _is_finite(tensors[0]):
        return False
    return not np.isnan(as_numpy(tensors[0])).any() and all(
        same_arrays(tensors[0], other) for other in tensors
    )


def _row(tensors: Sequence[Any], wide: bool) -> Any:
    if all(map(_is_on_gpu, tensors)):
        torch = sys.modules["torch"]
        parts = [(torch.view_as_real(x) if x.is_complex() else x).reshape(-1) for x in tensors]
        return torch.cat(
            [part.detach().double() if wide else part.detach().float() for part in parts]
        )
    parts = [real_values(as_numpy(tensor)).reshape(-1) for tensor in tensors]
    dtype = np.float64 if wide else np.float32
    if len(parts) == 1:
        is_half = not wide and parts[0].itemsize == 2 and dtype_name(parts[0]) not in INTEGER_DTYPES
        return parts[0] if is_half else parts[0].astype(dtype, copy=False)
    return np.concatenate(parts, dtype=dtype, casting="unsafe")


def _shaped(values: Any, tensor: Any) -> Any:
    return (values[::2] + 1j * values[1::2] if _kind(tensor)[1] else values).reshape(tensor.shape)


def _widest(tensors: Sequence[Any]) -> Any:
    return max(tensors, key=lambda x: (x.dtype.itemsize, dtype_name(x) == "bfloat16"))
