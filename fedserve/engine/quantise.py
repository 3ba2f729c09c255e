"""Rounds the step to what sites can fetch, so that they arrive at the server's very bits."""

from typing import NamedTuple

import numpy as np

from fedserve.blocks import encoded_bytes
from fedserve.engine.state import Blocks, Floats32
from fedserve.kernels.codec import codec

_REMAINDER_BITS = 8
_GLANCE = 4096


class Quantised(NamedTuple):
    change: Floats32
    codes: Blocks
    remainder: Blocks
    """What rounding has left out, to join the next step."""


def quantise(bits: int, remainder: Blocks | None, change: Floats32, parameters: int) -> Quantised:
    """Buffers stay exact. An empty step stays empty, lest the remainder pass for progress."""
    is_empty = not (change[:parameters:_GLANCE].any() or change[:parameters].any())
    if remainder is None:
        remainder = np.zeros(encoded_bytes(parameters, _REMAINDER_BITS), np.uint8)
    if is_empty:
        return Quantised(change, np.zeros(encoded_bytes(parameters, bits), np.uint8), remainder)
    return Quantised(*codec(bits).quantise(change, parameters, remainder))
