"""Rows of other types and layouts, which the kernels convert as they read."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fedserve.errors import ConfigError, NonFiniteRow
from fedserve.kernels.cpu import CpuBackend, available_targets
from fedserve.kernels.cpu_converted import ConvertedMatrix, CpuFloat64Backend
from tests.kernels import reference
from tests.kernels.conformance import PRIMITIVES, assert_same_bits
from tests.kernels.inputs import make_rows

HALVES = [np.float16, ml_dtypes.bfloat16]
KINDS = {
    "float16": lambda rows: rows.astype(np.float16),
    "bfloat16": lambda rows: rows.astype(ml_dtypes.bfloat16),
    "float64": lambda rows: rows.astype(np.float64),
    "column-major": np.asfortranarray,
    "some rows of a column-major matrix": lambda rows: np.asfortranarray([*rows, *rows])[
        : len(rows)
    ],
}


@pytest.fixture(params=available_targets())
def backend(request):
    return CpuBackend(threads=2, target=request.param)


def converted(backend, rows):
    return ConvertedMatrix(backend, rows.view("u2") if rows.dtype == ml_dtypes.bfloat16 else rows)


@pytest.mark.parametrize("kind", KINDS)
def test_every_primitive_gives_the_bits_of_a_float32_copy(backend, kind):
    for n, d in [(1, 5), (2, 16), (7, 33), (10, 2101), (37, 531), (150, 1043), (3, 180_001)]:
        rows = KINDS[kind](make_rows("normal", n, d))
        matrix, copy = converted(backend, rows), rows.astype(np.float32, order="C")
        assert_same_bits(backend, matrix, backend, backend.matrix(copy))
        assert_array_equal(list(matrix.rows), copy)
        assert_array_equal(matrix.take([n - 1, 0]).rows[0], copy[-1])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_non_finite_row_is_named(backend, kind, value):
    rows = make_rows("normal", 70, 40)
    rows[41, 9] = value
    for run in PRIMITIVES.values():
        with pytest.raises(NonFiniteRow, match="row 41"):
            run(backend, converted(backend, KINDS[kind](rows)))


@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_value_widens_exactly_and_every_tie_rounds_to_even(backend, dtype):
    halves = np.arange(2**16).astype(np.uint16).view(dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        values = halves.astype(np.float32)
        assert_array_equal(converted(backend, halves[None]).rows[0], values)
        ties = values[:-1] / 2 + values[1:] / 2
        beside = [np.nextafter(ties, np.float32(towards)) for towards in (0, np.inf)]
        values = np.concatenate([values, ties, *beside, np.float32([65519, 65520, 3.4e38])])
        narrowed = backend.to_halves(values, dtype is not np.float16).view(dtype)
        assert_array_equal(narrowed.astype(np.float32), values.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("offset", [0, 30, 1e9])
@pytest.mark.parametrize(("n", "d"), [(1, 3), (10, 4111), (33, 9), (101, 70), (300, 41)])
def test_float64_keeps_its_precision(backend, n, d, offset):
    rows = np.random.default_rng(n).standard_normal((n, d)) + offset
    rows[n // 2] *= 1e20
    matrix, ordered = CpuFloat64Backend(backend).matrix(rows), np.sort(rows, axis=0)
    near = {"rtol": 1e-14, "atol": 1e-14}
    assert_array_equal(matrix.ranked_value(n // 3), ordered[n // 3])
    assert_allclose(matrix.median(), np.median(rows, axis=0), **near)
    assert_allclose(matrix.trimmed_mean(n // 5), ordered[n // 5 : n - n // 5].mean(0), **near)
    assert_allclose(matrix.weighted_sum(np.ones(n)), rows.sum(axis=0), rtol=1e-13)
    reference.check_squared_distances(matrix.squared_distances, rows, rows)


@pytest.mark.parametrize(
    ("value", "error"), [(np.nan, NonFiniteRow), (np.inf, NonFiniteRow), (-4e38, ConfigError)]
)
def test_float64_names_a_bad_row(backend, value, error):
    for n, column in [(5, 0), (70, 20)]:
        rows = np.ones((n, 21))
        rows[3, column] = value
        with pytest.raises(error, match="row 3 "):
            CpuFloat64Backend(backend).matrix(rows).median()
