"""Rounds the step to what sites can fetch, so that they arrive at the server's very bits."""

from typing import NamedTuple

import numpy as np

from fedserve.blocks import encoded_bytes
from fedserve.engine.card_codec import quantise_on_card
from fedserve.engine.state import Blocks
from fedserve.kernels.base import Backend, Vector
from fedserve.kernels.codec import codec

_REMAINDER_BITS = 8
_GLANCE = 4096


class Quantised(NamedTuple):
    change: Vector
    codes: Blocks
    remainder: Blocks
    """What rounding has left out, to join the next step."""


def quantise(
    backend: Backend, bits: int, remainder: Blocks | None, change: Vector, parameters: int
) -> Quantised:
    """Buffers stay exact. An empty step stays empty, lest the remainder pass for progress."""
    xp = backend.xp
    is_empty = not (change[:parameters:_GLANCE].any() or change[:parameters].any())
    if remainder is None:
        remainder = xp.zeros(encoded_bytes(parameters, _REMAINDER_BITS), np.uint8)
    if is_empty:
        return Quantised(change, xp.zeros(encoded_bytes(parameters, bits), np.uint8), remainder)
    if backend.is_host:
        return Quantised(*codec(bits).quantise(change, parameters, remainder))
    return Quantised(*quantise_on_card(xp, bits, change, parameters, remainder))
