"""The kernels' own source and launch code, run on the host."""

import numpy as np
import pytest

import fedserve
from fedserve.kernels.cuda.backend import CudaBackend
from fedserve.kernels.cuda.catalogue import SORT_TILE, kernels_up_to
from tests.cuda.checks import CudaConformance
from tests.cuda.every_kernel import launch_every_kernel
from tests.cuda.shim.kernels import run_sanitized
from tests.kernels.inputs import make_rows


@pytest.fixture
def backend(gpu):
    return CudaBackend(gpu, 1)  # not the card that a thread starts on


class TestEmulated(CudaConformance):
    large_row_counts = (513, 1025, SORT_TILE)
    column_counts = (*CudaConformance.column_counts[:-1], 70_007)


@pytest.mark.timeout(900)
@pytest.mark.heavy
def test_the_same_suite_under_address_and_undefined_behaviour_sanitizers():
    done = run_sanitized("-m", "pytest", "-qx", "--capture=sys", f"{__file__}::TestEmulated")
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[:5000]


def test_the_sanitizer_program_and_the_catalogue_cover_the_same_kernels(backend, gpu):
    launch_every_kernel(backend)
    assert set(gpu.launched) == {kernel.name for kernel in kernels_up_to(SORT_TILE)}


def test_three_candidates_take_one_launch(backend, gpu):
    matrix, weights = backend.matrix(backend.from_host(make_rows("normal", 10, 50))), np.ones(10)
    matrix.prefetch([2, matrix.median_trim], weights)
    matrix.median(), matrix.trimmed_mean(2), matrix.weighted_sum(weights)
    assert gpu.launched == ["network_means<12, 4>"]


def test_ten_rows_do_the_arithmetic_of_ten(backend, gpu):
    assert backend.matrix(backend.from_host(make_rows("normal", 10, 50))).squared_distances.any()
    assert gpu.launched == ["few_pair_sums<true, 10, 3>", "sum_parts"]


@pytest.mark.parametrize("rule", ["fedavg", "median", "krum", "bulyan", "geometric-median"])
def test_aggregate_moves_no_row_to_the_host_and_keeps_the_current_card(backend, gpu, rule):
    rows = backend.from_host(make_rows("normal", 7, 5000))
    fedserve.aggregate(rows[:, :9])  # the self-check is over after this
    gpu.cuda.runtime.setDevice(0)
    gpu.bytes_to_host = 0
    assert fedserve.aggregate(rows, rule).device.id == 1
    assert gpu.bytes_to_host < rows[0].nbytes
    assert gpu.current.id == 0


def test_a_write_returns_before_its_copy_and_waits_for_the_rows_last_reader(backend, gpu, tmp_path):
    store = backend.row_store(2, 3, memory_budget=None, spill_dir=tmp_path)
    (copies,) = gpu.streams
    store.write(0, 0, np.float32([1, 2, 3]).data)
    assert (len(copies.pending), copies.waits) == (1, 1)
    assert backend.to_host(store.row(0)).tolist() == [1, 2, 3]
    store.write(1, 0, np.float32([4]).data)
    assert copies.waits == 1
    store.write(0, 0, np.float32([4]).data)
    assert copies.waits == 2
