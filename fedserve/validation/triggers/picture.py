"""Draws a trigger. It shows the change alone, without any validation example."""

import io
import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_LONGEST_SIDE = 128
_CHANNELS = (1, 3)


def picture_of(trigger: NDArray[np.float32]) -> bytes:
    """A PNG: grey where the input stays as it is, lighter where it rises, darker where it falls."""
    planes = _planes(trigger)
    levels = 127.5 * (1 + planes / (np.abs(planes).max() or 1))
    image = Image.fromarray(np.squeeze(levels.round().astype(np.uint8), _single(planes)))
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()


def _single(planes: NDArray[np.float32]) -> tuple[int, ...]:
    return (2,) if planes.shape[2] == 1 else ()


def _planes(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Height × width × one or three channels."""
    if values.ndim == 1:  # it may be a flattened square; if not, rows of that length do no harm
        width = math.ceil(math.sqrt(len(values)))
        values = np.pad(values, (0, -len(values) % width)).reshape(-1, width)
    if values.ndim == 3 and values.shape[0] in _CHANNELS:
        values = np.moveaxis(values, 0, -1)
    elif not (values.ndim == 3 and values.shape[2] in _CHANNELS):
        values = _extreme(values.reshape(-1, *values.shape[-2:]), 0)[..., None]
    for axis in (0, 1):
        step = math.ceil(values.shape[axis] / _LONGEST_SIDE)
        blocks = np.split(values, range(step, values.shape[axis], step), axis)
        values = np.stack([_extreme(block, axis) for block in blocks], axis)
    return values


def _extreme(values: NDArray[np.float32], axis: int) -> NDArray[np.float32]:
    """A mean would wash a few pixels out."""
    low, high = values.min(axis), values.max(axis)
    return np.where(high > -low, high, low)
