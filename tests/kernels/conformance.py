"""What every back end must do. Subclass `Conformance` beside a `backend` fixture."""

import itertools

import numpy as np
import pytest

from fedserve import blocks
from fedserve.errors import NonFiniteRow
from tests.kernels import reference
from tests.kernels.inputs import INPUTS, make_rows


def on(backend, rows):
    return backend.matrix(backend.from_host(np.asarray(rows, dtype=np.float32)))


def host_row(backend, row):
    return backend.to_host(backend.vector_of(row))


def vector_of(backend, matrix):
    return backend.from_host(np.linspace(-1, 1, matrix.d, dtype=np.float32))


def _fused(backend, matrix):
    weights = np.ones(matrix.n)
    matrix.prefetch([0], weights, distances=True)
    vectors = [backend.to_host(v) for v in (matrix.trimmed_mean(0), matrix.weighted_sum(weights))]
    return np.concatenate([*vectors, matrix.squared_distances.ravel()])


# Each reads every row, and gives a host array.
PRIMITIVES = {
    "median": lambda b, m: b.to_host(m.median()),
    "trimmed mean": lambda b, m: b.to_host(m.trimmed_mean(m.n // 4)),
    "ranked value": lambda b, m: b.to_host(m.ranked_value(m.n // 2)),
    "mean around median": lambda b, m: b.to_host(m.mean_around_median((m.n + 1) // 2)),
    "weighted sum": lambda b, m: b.to_host(m.weighted_sum(np.linspace(1, 2, m.n))),
    "squared distances": lambda b, m: m.squared_distances,
    "gram": lambda b, m: m.gram,
    "squared norms": lambda b, m: m.squared_norms,
    "matvec": lambda b, m: m.matvec(vector_of(b, m)),
    "squared distances to": lambda b, m: m.squared_distances_to(vector_of(b, m)),
    "fused": _fused,
}


def assert_same_bits(backend, matrix, other_backend, other):
    for name, run in PRIMITIVES.items():
        assert run(backend, matrix).tobytes() == run(other_backend, other).tobytes(), name


def check_order_statistics(backend, rows):
    n, matrix, host = len(rows), on(backend, rows), backend.to_host
    reference.check_trimmed_mean(host(matrix.median()), rows, (n - 1) // 2)
    reference.check_trimmed_mean(host(matrix.trimmed_mean(n // 5)), rows, n // 5)
    np.testing.assert_array_equal(host(matrix.ranked_value(n // 3)), np.sort(rows, axis=0)[n // 3])
    keep = n - 2 * (n // 5)
    reference.check_mean_around_median(host(matrix.mean_around_median(keep)), rows, keep)


def check_linear(backend, rows):
    matrix, last = on(backend, rows), backend.from_host(rows[-1])
    weights = np.linspace(-0.5, 1, len(rows)) / len(rows)
    reference.check_weighted_sum(backend.to_host(matrix.weighted_sum(weights)), rows, weights)
    reference.check_dot_products(matrix.matvec(last)[None], rows, rows[-1:])
    reference.check_squared_distances(matrix.squared_distances_to(last)[None], rows, rows[-1:])
    reference.check_squared_distances(matrix.squared_norms[None], rows, np.zeros((1, 1)))


def check_pairs(backend, rows):
    matrix = on(backend, rows)
    reference.check_squared_distances(matrix.squared_distances, rows, rows)
    reference.check_dot_products(matrix.gram, rows, rows)
    np.testing.assert_array_equal(matrix.squared_distances, matrix.squared_distances.T)
    np.testing.assert_array_equal(matrix.gram, matrix.gram.T)


def check_all(backend, rows):
    check_order_statistics(backend, rows)
    check_linear(backend, rows)
    check_pairs(backend, rows)


class Conformance:
    """A slow back end, such as an emulated one, overrides the sizes."""

    row_counts = (*range(1, 36), 47, 48, 63, 64, 65, 100, 127, 128, 129, 200, 257, 300)
    large_row_counts = (513, 1000, 1025, 4097, 10_000)
    """Not used for pairs, whose result alone would take 800 MB."""
    column_counts = (1, 2, 15, 16, 17, 31, 511, 512, 513, 2049, 40_001, 300_007)
    awkward_shapes = ((5, 1037), (10, 531), (37, 70))
    examples = 40

    def test_any_number_of_rows(self, backend):
        for n in self.row_counts:
            check_all(backend, make_rows("normal", n, 35, seed=n))

    def test_thousands_of_rows(self, backend):
        for n in self.large_row_counts:
            rows = make_rows("normal", n, 19, seed=n)
            check_order_statistics(backend, rows)
            check_linear(backend, rows)

    def test_any_number_of_columns(self, backend):
        for d in self.column_counts:
            check_all(backend, make_rows("normal", 6, d, seed=d))

    @pytest.mark.parametrize("name", INPUTS)
    def test_awkward_input(self, backend, name):
        for n, d in self.awkward_shapes:
            check_all(backend, make_rows(name, n, d))

    def test_any_finite_values(self, backend):
        # Imported here so that the rest runs on a GPU machine with nothing more installed.
        pytest.importorskip("hypothesis")
        from hypothesis import HealthCheck, given, settings
        from hypothesis import strategies as st
        from hypothesis.extra.numpy import array_shapes, arrays

        values = st.floats(width=32, allow_nan=False, allow_infinity=False)

        @settings(max_examples=self.examples, suppress_health_check=[HealthCheck.too_slow])
        @given(
            arrays(np.float32, array_shapes(min_dims=2, max_dims=2, max_side=40), elements=values)
        )
        def holds(rows):
            check_all(backend, rows)

        holds()

    def test_nearly_identical_rows_keep_their_order(self, backend):
        rows = np.float32([[1000.1], [1000], [1000.001], [1000.002], [1000.003]]).repeat(
            100, axis=1
        )
        distances = on(backend, rows).squared_distances
        reference.check_squared_distances(distances, rows, rows)
        assert np.sort(distances)[:, 1:3].sum(axis=1).argmax() == 0

    def test_identical_rows_tie_exactly(self, backend):
        rows = make_rows("normal", 9, 700)
        rows[7] = rows[2]
        distances = on(backend, rows).squared_distances
        np.testing.assert_array_equal(distances[2], distances[7])

    def test_a_small_value_survives_between_large_ones(self, backend):
        for values in itertools.permutations([1e8, 1, -1e8]):
            matrix = on(backend, np.float32(values)[:, None].repeat(20, axis=1))
            assert backend.to_host(matrix.weighted_sum([1, 1, 1])).tolist() == [1] * 20
            np.testing.assert_allclose(backend.to_host(matrix.trimmed_mean(0)), 1 / 3, rtol=1e-6)

    def test_equal_rows_come_back_exactly(self, backend):
        row = make_rows("normal", 1, 50)[0]
        for n in (3, 10, 23, 40):
            matrix = on(backend, [row] * n)
            np.testing.assert_array_equal(backend.to_host(matrix.trimmed_mean(n // 5)), row)

    def test_order_statistics_ignore_the_order_of_rows(self, backend):
        rows = make_rows("mixed scales", 41, 50)
        forward, backward = on(backend, rows), on(backend, rows[::-1].copy())
        for name in ("median", "trimmed mean", "mean around median"):
            run = PRIMITIVES[name]
            np.testing.assert_array_equal(run(backend, forward), run(backend, backward))

    def test_nearest_values_tie_towards_the_smaller(self, backend):
        assert backend.to_host(on(backend, [[3], [1], [2]]).mean_around_median(2)) == [1.5]

    @pytest.mark.parametrize("primitive", PRIMITIVES)
    @pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
    def test_the_first_non_finite_row_is_named(self, backend, primitive, value):
        for n, row, column in [(1, 0, 3), (7, 0, 0), (7, 3, 36), (7, 6, 20), (40, 33, 17)]:
            rows = make_rows("normal", n, 37)
            rows[row, column] = rows[-1, 1 if row < n - 1 else column] = value
            with pytest.raises(NonFiniteRow) as raised:
                PRIMITIVES[primitive](backend, on(backend, rows))
            assert raised.value.row == row

    @pytest.mark.parametrize(
        "name", ["normal", "nearly identical", "a row of 3e38", "all near the largest"]
    )
    @pytest.mark.parametrize("size", [2, 10])
    def test_means_of_groups(self, backend, name, size):
        rows = make_rows(name, 13, 150)
        groups = np.random.default_rng(0).permuted(np.tile(np.arange(13) < size, (8, 1)), axis=1)
        for group, mean in zip(groups, on(backend, rows).means_of(groups).rows, strict=True):
            reference.check_mean(backend.to_host(mean), rows[group].astype(np.float64))

    def test_scaled_and_joined_rows(self, backend):
        rows, factors = make_rows("normal", 5, 150), np.array([0.5, 1, -2, 1])
        extra = backend.from_host(rows[4, 20:].copy())
        matrix = on(backend, rows[:4]).columns(20, 150).scaled(factors).joined(extra)
        expected = rows[:, 20:] * np.float32([*factors, 1])[:, None]
        np.testing.assert_array_equal([backend.to_host(row) for row in matrix.rows], expected)
        reference.check_trimmed_mean(backend.to_host(matrix.median()), expected, 2)

    def test_rows_of_weight_zero_are_not_read(self, backend):
        matrix = on(backend, [[1, 2], [np.nan, np.inf], [3, 4]])
        assert backend.to_host(matrix.weighted_sum([1, 0, 2])).tolist() == [7, 10]
        assert backend.to_host(matrix.weighted_sum([0, 0, 0])).tolist() == [0, 0]
        with pytest.raises(NonFiniteRow, match="row 1"):
            matrix.weighted_sum([0, 1, 1])

    @pytest.mark.parametrize("n", [3, 10, 45])
    @pytest.mark.parametrize("distances", [False, True])
    def test_one_fused_pass_gives_what_separate_ones_do(self, backend, n, distances):
        rows, weights = make_rows("normal", n, 300), np.linspace(0, 1, n)
        fused, host = on(backend, rows), backend.to_host
        trims = [0, 1, fused.median_trim]
        fused.prefetch(trims, weights, distances=distances)
        np.testing.assert_array_equal(fused.squared_distances, on(backend, rows).squared_distances)
        for trim in trims:
            alone = on(backend, rows).trimmed_mean(trim)
            np.testing.assert_array_equal(host(fused.trimmed_mean(trim)), host(alone))
        alone = on(backend, rows).weighted_sum(weights)
        np.testing.assert_array_equal(host(fused.weighted_sum(weights)), host(alone))

    def test_results_ignore_where_rows_lie(self, backend):
        rows = make_rows("normal", 9, 1100)
        shifted = [np.concatenate([row[:i], row]) for i, row in enumerate(rows)]
        scattered = backend.matrix([backend.from_host(row)[i:] for i, row in enumerate(shifted)])
        assert_same_bits(backend, on(backend, rows), backend, scattered)

    def test_views_match_copies(self, backend):
        rows = make_rows("normal", 9, 200)
        view = on(backend, rows).take([7, 1, 1, 4]).columns(3, 150)
        assert_same_bits(backend, view, backend, on(backend, rows[[7, 1, 1, 4], 3:150].copy()))

    def test_inputs_are_left_alone(self, backend):
        rows = make_rows("descending", 6, 90)
        given_rows = backend.from_host(rows.copy())
        for run in PRIMITIVES.values():
            run(backend, backend.matrix(given_rows))
        np.testing.assert_array_equal(backend.to_host(given_rows), rows)

    def test_first_non_finite(self, backend):
        vector = make_rows("all near the largest", 1, 1003)[0]
        assert backend.first_non_finite(backend.from_host(vector)) is None
        for index, value in [(1002, np.inf), (517, np.nan), (516, -np.inf), (0, np.nan)]:
            vector[index] = value
            assert backend.first_non_finite(backend.from_host(vector)) == index

    def test_a_store_takes_chunks_of_any_length_and_reuses_rows(self, backend, tmp_path):
        store = backend.row_store(3, 1001, memory_budget=None, spill_dir=tmp_path)
        for seed, chunk in enumerate([1001, 4004]):
            rows = make_rows("normal", 3, 1001, seed)
            for offset, slot in itertools.product(range(0, 4004, chunk), [2, 0, 1]):
                store.write(slot, offset, memoryview(rows[slot].tobytes())[offset : offset + chunk])
            stored = [store.row(slot) for slot in range(3)]
            np.testing.assert_array_equal([host_row(backend, row) for row in stored], rows)
            reference.check_trimmed_mean(backend.to_host(backend.matrix(stored).median()), rows, 1)
        store.close()

    @pytest.mark.parametrize(("bits", "count"), [(8, 64), (8, 1001), (4, 1001), (8, 1_100_003)])
    def test_a_store_decodes_blocks_into_just_their_columns(self, backend, tmp_path, bits, count):
        shape = -(-count // 64), blocks.block_bytes(bits)
        data = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        data[:, 1] %= 0x7C
        store = backend.row_store(2, count + 67, memory_budget=None, spill_dir=tmp_path)
        assert store.decode(1, slice(0, count + 67), np.ones(count + 67, "f4").view("u1").data, 32)
        assert store.decode(1, slice(64, 64 + count), data.reshape(-1).data, bits)
        expected = np.pad(blocks.decode(data, bits)[:count], (64, 3), constant_values=1)
        assert host_row(backend, store.row(1)).tobytes() == expected.tobytes()
        data[-1, 1] = 0xFF
        assert not store.decode(0, slice(0, count), data.reshape(-1).data, bits)
        store.close()
