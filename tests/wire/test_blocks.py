"""The block format, in NumPy for sites and in SIMD for the server."""

import itertools

import numpy as np
import pytest

from fedserve import blocks
from fedserve.kernels import _native
from fedserve.tensors.arrays import BFLOAT16

pytestmark = pytest.mark.parametrize("bits", [8, 4])


def awkward(count=64 * 9 + 5):
    values = np.random.default_rng(0).standard_normal(count).astype(np.float32)
    for block, factor in enumerate([0, 1e-42, 1e-36, 1e30, -1e-3]):
        values[64 * block : 64 * (block + 1)] *= np.float32(factor)
    values[400] = 1e4
    return values


def encoded(values, bits, seed=0):
    out = np.empty(blocks.encoded_bytes(len(values), bits), np.uint8)
    blocks.encode(values, bits, blocks.dither(seed, len(values)), out)
    return out


def quantum(values, bits):
    largest = np.abs(blocks.padded(values)).reshape(-1, 64).max(axis=1).astype(np.float64)
    scale = np.maximum(largest / (2 ** (bits - 1) - 1) * (1 + 2**-7), 2.0**-126)
    return np.repeat(scale, 64)[: len(values)]


def test_the_bytes_are_as_the_protocol_says(bits):
    values = np.zeros(64, np.float32)
    most = 2 ** (bits - 1) - 1
    values[[0, 1, 32]] = -most / 2, 0.5, 1.5
    codes = {8: [0x81, 1, *[0] * 30, 3, *[0] * 31], 4: [0x39, 1, *[0] * 30]}[bits]
    assert encoded(values, bits).tolist() == [0x00, 0x3F, *codes]


def test_a_value_comes_back_within_one_step_and_zero_stays_zero(bits):
    values = awkward()
    values[::7] = 0
    back = blocks.decode(encoded(values, bits), bits)
    assert (np.abs(back[: len(values)] - values) <= quantum(values, bits)).all()
    assert not back[: len(values) : 7].any() and not back[len(values) :].any()


def test_rounding_is_unbiased_even_beside_an_outlier(bits):
    values = awkward()[384:]
    draws = [blocks.decode(encoded(values, bits, seed), bits)[: len(values)] for seed in range(900)]
    error = (np.mean(draws, axis=0, dtype=np.float64) - values) / quantum(values, bits)
    assert np.abs(error).max() < 4.5 * 0.5 / 30


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf, 3.4e38])
def test_a_value_that_cannot_travel_spoils_its_scale(bits, value):
    values = awkward()
    assert blocks.first_bad_scale(encoded(values, bits), bits) is None
    values[450] = value
    assert blocks.first_bad_scale(encoded(values, bits), bits) == 7


@pytest.mark.parametrize("target", _native.targets())
@pytest.mark.parametrize("misalignment", range(0, 16, 3))
def test_every_target_decodes_any_bytes_to_the_same_bits(bits, target, misalignment):
    data = np.random.default_rng(1).integers(0, 256, (40, blocks.block_bytes(bits)), np.uint8)
    data[:, 1] %= 0x7C
    room, count = np.zeros(40 * 64 + 16, np.float32), 40 * 64 - misalignment
    codec, out = _native.Codec(target, bits), room[misalignment:][:count]
    assert codec.decode(data.reshape(-1), out)
    assert np.isfinite(out).all() and out.tobytes() == blocks.decode(data, bits)[:count].tobytes()
    assert not room[misalignment + count :].any()
    data[misalignment, 1] = 0x7C
    assert not codec.decode(data.reshape(-1), out)


@pytest.mark.parametrize("target", _native.targets())
def test_every_target_widens_floats_and_finds_any_that_is_not_finite(bits, target):
    codec, dtype = _native.Codec(target, 4 * bits), {8: np.float32, 4: BFLOAT16}[bits]
    for start, count in itertools.product(range(17), (0, 1, 15, 50)):
        values, room = awkward()[180:][:count].astype(dtype), np.zeros(80, np.float32)
        assert codec.decode(values.view(np.uint8), room[start:][:count])
        assert (room == np.pad(values.astype(np.float32), (start, 80 - start - count))).all()
        for index in range(count):
            spoiled = values.copy()
            spoiled[index] = [np.nan, np.inf, -np.inf][index % 3]
            assert not codec.decode(spoiled.view(np.uint8), room[start:][:count])


def test_the_servers_steps_add_up_to_what_was_asked_on_every_target(bits):
    step, count, results = awkward(), 64 * 8 + 9, set()
    for target in _native.targets():
        remainder, total = np.zeros(blocks.encoded_bytes(count, 8), np.uint8), np.zeros(len(step))
        for _ in range(50):
            taken, codes, remainder = _native.Codec(target, bits).quantise(step, count, remainder)
            assert taken[:count].tobytes() == blocks.decode(codes, bits)[:count].tobytes()
            assert (taken[count:] == step[count:]).all()
            total += taken
        error = np.abs(total - 50.0 * step)[:count]
        assert (error <= quantum(step[:count], bits) + 50 * 2.0**-127).all()
        results.add(total.tobytes() + remainder.tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("chunk_bytes", [1, 33, 66, 67, 500])
def test_chunks_cut_anywhere_give_whole_blocks_in_order(bits, chunk_bytes):
    data, size = encoded(awkward(), bits).tobytes(), blocks.block_bytes(bits)
    units, joined = blocks.WholeUnits(size), b""
    for start in range(0, len(data), chunk_bytes):
        for before, run in units.of(memoryview(data[start : start + chunk_bytes])):
            assert before * size == len(joined) and len(run) % size == 0
            joined += run
    assert joined == data
