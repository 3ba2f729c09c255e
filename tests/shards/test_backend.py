import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from bench.harness import filled
from bench.machine import proc_field
from fedserve.errors import DeviceError, NonFiniteRow
from fedserve.kernels.cpu import CpuBackend
from fedserve.kernels.shards.backend import ShardedBackend, ShardedRow, column_bounds
from fedserve.rules.base import RoundContext
from fedserve.rules.registry import make_rule
from tests.cuda.rounds import ServerRounds
from tests.kernels.conformance import PRIMITIVES, Conformance, assert_same_bits, host_row, on
from tests.kernels.inputs import INPUTS, make_rows
from tests.resilience.rig import wait_for

CPU = CpuBackend(1)
BY_COLUMN = "median", "trimmed mean", "ranked value", "mean around median", "weighted sum"


def stored(backend, rows, budget=None, folder=Path()):
    store = backend.row_store(len(rows), len(rows[0]), memory_budget=budget, spill_dir=folder)
    return filled(store, rows)


class Spreading(ShardedBackend):
    """Else the suite's matrices would stay on rank 0."""

    def matrix(self, rows):
        return super().matrix(rows if isinstance(rows[0], ShardedRow) else stored(self, rows))


@pytest.fixture
def backend(ranks):
    return ShardedBackend(ranks, CPU)


class TestConformance(Conformance):
    @pytest.fixture
    def backend(self, ranks):
        return Spreading(ranks, CPU)

    @pytest.mark.heavy
    def test_thousands_of_rows(self, backend):
        super().test_thousands_of_rows(backend)

    def test_views_match_copies(self, backend):
        """A view is split where the whole was, so its sums have another order than a copy's."""
        rows, order = make_rows("normal", 9, 200), [7, 1, 1, 4]
        narrow = on(backend, rows).take(order).columns(3, 150)
        copied = on(backend, rows[order, 3:150])
        for name, run in PRIMITIVES.items():
            tolerance = 0 if name in BY_COLUMN else 1e-4
            np.testing.assert_allclose(run(backend, narrow), run(backend, copied), tolerance)


class TestServer(ServerRounds):
    @pytest.mark.heavy
    def test_a_backdoor_is_removed_and_a_second_run_gives_the_same_bits(self, backend):
        super().test_a_backdoor_is_removed_and_a_second_run_gives_the_same_bits(backend)


@pytest.mark.parametrize("name", INPUTS)
def test_what_is_computed_by_column_has_the_bits_of_one_process(backend, name):
    for n, d in [(7, 1), (10, 5003), (37, 700), (300, 131)]:
        rows = make_rows(name, n, d)
        spread, whole = backend.matrix(stored(backend, rows)), CPU.matrix(rows)
        for job in BY_COLUMN:
            run = PRIMITIVES[job]
            assert run(backend, spread).tobytes() == run(CPU, whole).tobytes(), job


@pytest.mark.parametrize("size", [2, 3, 8])
@pytest.mark.parametrize("rows", [1, 5, 32, 1000])
def test_every_rank_has_columns_and_none_much_more_than_its_share(rows, size):
    bounds = column_bounds(rows, 10**6, size)
    held = rows * np.diff(bounds) / 10**6
    assert (bounds[0], bounds[-1], len(held)) == (0, 10**6, size)
    assert 0 < held[0] < rows / size and held.max() <= (rows + 6.01) / size


def test_results_repeat_also_when_spilled(backend, tmp_path):
    rows = make_rows("normal", 9, 400_003)
    first, second = stored(backend, rows), stored(backend, rows, 1 << 20, tmp_path)
    assert_same_bits(backend, backend.matrix(first), backend, backend.matrix(second))


def test_columns_that_rank_0_has_none_of(backend):
    rows = make_rows("normal", 5, 90)
    tail = backend.matrix(stored(backend, rows)).columns(70, 90)
    np.testing.assert_array_equal(tail.median(), np.median(rows[:, 70:], axis=0))
    means = tail.means_of(np.eye(5, dtype=bool)[:2]).joined(rows[0, :20].copy())
    np.testing.assert_array_equal(list(means.rows), [*rows[:2, 70:], rows[0, :20]])


def test_a_stale_row_is_scaled_on_every_rank(backend):
    rows = make_rows("normal", 2, 50)
    first, second = stored(backend, rows)
    second *= np.float32(0.5)
    np.testing.assert_array_equal(host_row(backend, first), rows[0])
    np.testing.assert_array_equal(host_row(backend, second), rows[1] / 2)


def test_the_first_bad_row_is_named_whichever_rank_has_it(backend):
    rows = make_rows("normal", 6, 90)
    rows[4, 0] = rows[2, -1] = np.nan
    with pytest.raises(NonFiniteRow, match="row 2"):
        backend.matrix(stored(backend, rows)).median()


def test_errors_leave_the_ranks_in_step(backend):
    rows = make_rows("normal", 3, 90)
    matrix = backend.matrix(stored(backend, rows))
    with pytest.raises(ValueError, match="at least one"):
        matrix.mean_around_median(0)
    with pytest.raises(DeviceError, match=r"rank \d: .*at least one"):
        matrix.columns(80, 90).mean_around_median(0)
    with pytest.raises(ValueError, match="90 float32"):
        matrix.matvec(np.ones(91, np.float32))
    np.testing.assert_array_equal(matrix.median(), np.median(rows, axis=0))


def test_runs_share_the_ranks(backend):
    def run(seed):
        rows = make_rows("normal", 5, 70_000, seed)
        medians = [backend.matrix(stored(backend, rows)).median() for _ in range(10)]
        return (medians == np.median(rows, axis=0)).all()

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(run, range(3)))


def test_ranks_give_back_the_rows_that_nobody_holds(ranks, backend):
    def resident_mb():
        return int(proc_field(f"{ranks.others[-1].pid}/status", "VmRSS").split()[0]) >> 10

    before, rows = resident_mb(), stored(backend, np.ones((6, 15_000_000), np.float32))
    ranks.feed.settle()
    assert resident_mb() > before + 90
    del rows
    gc.collect()
    wait_for(lambda: resident_mb() < before + 30, "the rank to free its rows")


@pytest.mark.parametrize(
    ("rule", "params"),
    [
        *((rule, {}) for rule in ("fedavg", "median", "trimmed-mean", "krum", "multi-krum")),
        *((rule, {}) for rule in ("bulyan", "cge", "mean-around-median", "clipped-mean")),
        *((rule, {}) for rule in ("centered-clipping", "geometric-median", "screened-mean")),
        *(
            ("median", {step: 2 if step == "bucketing" else True})
            for step in ("nnm", "arc", "bucketing")
        ),
    ],
)
def test_a_rule_moves_a_few_vectors_however_many_updates(ranks, backend, rule, params):
    n, d = 60, 30_000
    rows, moved = make_rows("normal", n, d), ranks.link.moved

    def outcome(matrix):
        context = RoundContext([f"site-{i}" for i in range(n)], np.ones(n), parameter_count=d)
        made = make_rule(rule, params, clients_per_round=n, strict=True, validator=None)
        return made.aggregate(matrix, context).update

    matrix, before = backend.matrix(stored(backend, rows)), moved["rules"]
    np.testing.assert_allclose(outcome(matrix), outcome(CPU.matrix(rows)), atol=1e-5)
    assert 0 < moved["rules"] - before < 8 * 4 * d
