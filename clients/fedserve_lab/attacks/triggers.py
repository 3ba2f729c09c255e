"""Marks that a backdoor puts on images."""

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from fedserve.errors import ConfigError

Images = NDArray[np.uint8]
Shape = tuple[int, ...]
"""Channels, height and width."""
Pattern = Literal["random", "chequer", "white"]
Place = tuple[float, float]
"""Down and across, each from 0 to 1."""


class Trigger(NamedTuple):
    """Both have one image's shape."""

    pixels: NDArray[np.floating]
    opacity: NDArray[np.floating]

    def on(self, images: Images) -> Images:
        """A copy with the trigger."""
        return (images + self.opacity * (self.pixels - images)).round().astype(np.uint8)


def image_shape(inputs: NDArray[Any]) -> Shape:
    if inputs.ndim != 4 or inputs.dtype != np.uint8:
        raise ConfigError(
            "backdoor needs uint8 images of shape (count, channels, height, width), "
            f"but this task's inputs are {inputs.dtype} with {inputs.ndim} dimensions"
        )
    return inputs.shape[1:]


def pixels_of(pattern: Pattern, shape: Shape, rng: Generator) -> NDArray[np.floating]:
    if pattern == "random":
        return 255.0 * rng.integers(2, size=shape)
    if pattern == "chequer":
        return 255.0 * np.broadcast_to(np.indices(shape[1:]).sum(axis=0) % 2, shape)
    return np.full(shape, 255.0)


def square(shape: Shape, size: float, place: Place) -> NDArray[np.floating]:
    """Ones in a square whose side is `size` of the image's."""
    side, opacity = max(1, round(size * min(shape[1:]))), np.zeros(shape)
    top, left = (round(at * (whole - side)) for at, whole in zip(place, shape[1:], strict=True))
    opacity[:, top : top + side, left : left + side] = 1
    return opacity


def bars(shape: Shape, size: float, place: Place) -> NDArray[np.floating]:
    """Four opacities: bars in two rows and two columns, each `size` of the side in length."""
    side = min(shape[1:])
    length, width = max(1, round(size * side)), max(1, round(size * side / 4))
    opacities = np.zeros((4, *shape))
    for index, opacity in enumerate(opacities):
        top, left = index // 2 * 3 * width, index % 2 * (length + 2 * width)
        opacity[:, top : top + width, left : left + length] = 1
    room = np.subtract(shape[1:], (4 * width, 2 * (length + width))).clip(min=0)
    return np.roll(opacities, (room * place).round().astype(int), axis=(2, 3))
