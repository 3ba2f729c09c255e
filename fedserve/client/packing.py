"""An update's floats, as the run's `transfer` has them travel."""

from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from fedserve import blocks
from fedserve.errors import UpdateRefused
from fedserve.tensors.difference import WINDOW, Windows
from fedserve.tensors.layout import Layout
from fedserve.wire.federation_pb2 import DescribeResponse


class Packed(NamedTuple):
    payload: NDArray[np.uint8]
    is_zero: bool


def rounding_seed(client: str, number: int) -> int:
    """The same in every try, so that a run that is killed ends in the same bits."""
    return xxhash.xxh3_64_intdigest(f"{client} {number}".encode())


def pack(
    update: Windows,
    layout: Layout,
    run: DescribeResponse,
    seed: int,
    room: NDArray[np.uint8] | None = None,
) -> Packed:
    """`seed` decides the rounding. `room` is memory to use instead of fresh."""
    bits, dtype = run.code_bits, np.dtype(run.update_dtype)
    coded = layout.parameter_count if bits else 0
    split = blocks.encoded_bytes(coded, bits)
    nbytes = split + (layout.float_count - coded) * dtype.itemsize
    payload = np.empty(nbytes, np.uint8) if room is None else room[:nbytes]
    plain, noise, is_zero = (
        payload[split:].view(dtype),
        blocks.dither(seed, min(WINDOW, coded)),
        True,
    )
    for first, window in update:
        is_zero = is_zero and not window.any()
        values, rest = window[: max(0, coded - first)], window[max(0, coded - first) :]
        if len(values):
            ends = (blocks.encoded_bytes(end, bits) for end in (first, first + len(values)))
            blocks.encode(values, bits, noise, out := payload[slice(*ends)])
            if blocks.first_bad_scale(out, bits) is not None:
                name = layout.name_at(first + int(np.abs(values).argmax()))
                raise UpdateRefused(f"{name!r} holds NaN, infinity or a value near it", "values")
        with np.errstate(over="ignore"):
            plain[max(0, first - coded) :][: len(rest)] = rest
    return Packed(payload, is_zero)
