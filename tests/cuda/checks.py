"""The conformance suite, and cases aimed at the CUDA kernels' own seams; emulated or real."""

import threading

import numpy as np
import pytest

import fedserve
from fedserve.errors import ConfigError, DeviceError, NonFiniteRow
from fedserve.kernels.cuda.catalogue import NETWORK_SIZES, SORT_TILE
from fedserve.kernels.cuda.store import STAGING_BUFFERS, STAGING_BYTES
from fedserve.rules.registry import BUILT_IN
from tests.kernels import reference
from tests.kernels.conformance import (
    PRIMITIVES,
    Conformance,
    assert_same_bits,
    check_all,
    check_pairs,
    on,
)
from tests.kernels.inputs import make_rows

NEED_VALIDATION = ("ensemble", "guard", "fltrust", "screen-each")


class CudaConformance(Conformance):
    @pytest.mark.parametrize("n", [4, 8, 12, 16])
    def test_small_networks_sort_every_input_of_zeros_and_ones(self, backend, n):
        rows = (np.arange(2**n) >> np.arange(n)[:, None] & 1).astype(np.float32)
        matrix = on(backend, rows)
        ranks = [backend.to_host(matrix.ranked_value(rank)) for rank in range(n)]
        np.testing.assert_array_equal(ranks, np.sort(rows, axis=0))

    def test_every_rank_of_every_larger_network(self, backend):
        for n in (*NETWORK_SIZES[4:], 131):
            rows = make_rows("normal", n, 64, seed=n)
            matrix = on(backend, rows)
            ranks = [backend.to_host(matrix.ranked_value(rank)) for rank in range(n)]
            np.testing.assert_array_equal(ranks, np.sort(rows, axis=0))

    @pytest.mark.parametrize("n", [15, 104, 105, 140])
    def test_more_trims_than_one_launch_takes(self, backend, n):
        rows, weights = make_rows("normal", n, 70), np.linspace(0, 1, n)
        matrix = on(backend, rows)
        matrix.prefetch(range(7), weights)
        for trim in range(7):
            reference.check_trimmed_mean(backend.to_host(matrix.trimmed_mean(trim)), rows, trim)
        reference.check_weighted_sum(backend.to_host(matrix.weighted_sum(weights)), rows, weights)

    @pytest.mark.parametrize("name", ["nearly identical", "a row of 1e30"])
    @pytest.mark.parametrize("n", [7, 14, 19])
    def test_blocks_that_run_through_many_tiles(self, backend, monkeypatch, n, name):
        """As with a large model: the pipeline wraps round, and float32 sums are flushed."""
        monkeypatch.setattr("fedserve.kernels.cuda.card.TARGET_BLOCKS", 2)
        rows = make_rows(name, n, 36_004 if n == 7 else 20_004)
        check_pairs(backend, rows)
        check_pairs(backend, rows[:, :-1])
        reference.check_dot_products(on(backend, rows).squared_norms[:1, None], rows[:1], rows[:1])

    @pytest.mark.parametrize("outlier", [0, 17, 40, 69])
    def test_an_outlier_changes_no_bit_of_other_pairs(self, backend, outlier):
        rows = make_rows("normal", 70, 130)
        clean, others = on(backend, rows.copy()), np.ix_(*[np.arange(70) != outlier] * 2)
        rows[outlier] = 1e30
        check_pairs(backend, rows)
        attacked = on(backend, rows)
        assert (attacked.squared_distances[others] == clean.squared_distances[others]).all()
        assert (attacked.gram[others] == clean.gram[others]).all()

    @pytest.mark.parametrize("n", [10, 13, 50])
    def test_equal_rows_give_one_dot_product_wherever_they_are(self, backend, n):
        assert len(np.unique(on(backend, make_rows("normal", 1, 900).repeat(n, 0)).gram)) == 1

    def test_subnormal_values_are_kept(self, backend):
        for n in (7, 130):
            rows = make_rows("ties", n, 9) * np.float32(1e-42)
            check_all(backend, rows)
            np.testing.assert_array_equal(
                backend.to_host(on(backend, rows).ranked_value(0)), rows.min(0)
            )

    def test_a_second_run_gives_the_same_bits(self, backend):
        rows = make_rows("normal", 35, 1500)
        assert_same_bits(backend, on(backend, rows), backend, on(backend, rows))

    def test_a_non_finite_row_among_many_is_named(self, backend):
        rows = make_rows("normal", 140, 70)
        rows[133, 69] = np.inf
        for run in PRIMITIVES.values():
            with pytest.raises(NonFiniteRow, match="row 133"):
                run(backend, on(backend, rows))

    def test_no_kernel_is_launched_on_a_wrong_array(self, backend):
        row = backend.from_host(np.ones(8, np.float32))
        for wrong in (row[:7], row.astype(np.float64), np.ones(8, np.float32)):
            with pytest.raises(ValueError, match="8 contiguous float32 values"):
                backend.matrix([row, wrong])
            with pytest.raises(ValueError, match="8 contiguous float32 values"):
                backend.matrix([row]).matvec(wrong)
        with pytest.raises(ValueError, match="contiguous"):
            backend.first_non_finite(row[::2])
        with pytest.raises(ValueError, match="weights"):
            backend.matrix([row]).weighted_sum([1, 1])
        with pytest.raises(ValueError, match="ranks"):
            backend.matrix([row]).mean_around_median(2)

    def test_uploads_from_threads_outrun_the_staging_buffers(self, backend, tmp_path):
        rows = make_rows("normal", 3, STAGING_BUFFERS * STAGING_BYTES // 8 + 1)
        store = backend.row_store(*rows.shape, memory_budget=None, spill_dir=tmp_path)

        def upload(slot, chunk):
            data = memoryview(rows[slot].tobytes())
            for offset in range(0, len(data), chunk):
                store.write(slot, offset, data[offset : offset + chunk])

        chunks = enumerate([100_003, STAGING_BYTES, 3 * STAGING_BYTES + 1])
        threads = [threading.Thread(target=upload, args=pair) for pair in chunks]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        for slot, row in enumerate(rows):
            assert np.array_equal(backend.to_host(store.row(slot)), row)
        store.close()

    def test_a_store_refuses_writes_outside_its_rows(self, backend, tmp_path):
        store = backend.row_store(2, 10, memory_budget=None, spill_dir=tmp_path)
        for slot, offset in [(2, 0), (-1, 0), (0, 37), (0, -1)]:
            with pytest.raises(ValueError, match="do not fit"):
                store.write(slot, offset, memoryview(bytes(4)))
        store.close()
        store.close()

    @pytest.mark.parametrize(
        ("rows", "columns", "cause"),
        [
            (10, 10**11, "working room, but cuda:. has"),
            (SORT_TILE + 1, 1, "at most 11,264 updates"),
        ],
    )
    def test_too_large_a_round_is_refused(self, backend, tmp_path, rows, columns, cause):
        with pytest.raises(DeviceError, match=cause):
            backend.row_store(rows, columns, memory_budget=None, spill_dir=tmp_path)

    @pytest.mark.parametrize("nnm", [False, True])
    @pytest.mark.parametrize("rule", [rule for rule in BUILT_IN if rule not in NEED_VALIDATION])
    def test_aggregate_agrees_with_the_cpu(self, backend, rule, nnm):
        rows = make_rows("normal", 11, 301)
        rows[4] *= 50
        given = backend.from_host(rows)
        result = fedserve.aggregate(given, rule, nnm=nnm)
        assert type(result) is type(given) and result.device.id == given.device.id
        expected = fedserve.aggregate(rows, rule, nnm=nnm)
        np.testing.assert_allclose(backend.to_host(result), expected, atol=2e-5)

    def test_every_pre_step_agrees_with_the_cpu(self, backend):
        rows, steps = make_rows("normal", 11, 301), {"arc": True, "bucketing": 2, "nnm": True}
        result = fedserve.aggregate(backend.from_host(rows), **steps)
        expected = fedserve.aggregate(rows, **steps)
        np.testing.assert_allclose(backend.to_host(result), expected, atol=2e-5)

    def test_aggregate_takes_other_types_and_strides(self, backend):
        rows = np.abs(make_rows("ties", 5, 40))
        given, expected = backend.from_host(rows), np.median(rows, axis=0)
        by_column = backend.from_host(rows.T.copy()).T
        converted = given.astype(np.float64), given.astype(np.int32)
        for form in (*converted, by_column, given[::-1], list(given)):
            np.testing.assert_array_equal(backend.to_host(fedserve.aggregate(form)), expected)
        with pytest.raises(ConfigError, match="real numbers"):
            fedserve.aggregate(given.astype(np.complex64))
        with pytest.raises(ConfigError, match="row 1 is on cpu"):
            fedserve.aggregate([given[0], rows[1]])
