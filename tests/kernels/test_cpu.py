import numpy as np
import pytest

from fedserve.errors import ConfigError, NonFiniteRow
from fedserve.kernels.cpu import CpuBackend, available_targets
from tests.kernels.conformance import PRIMITIVES, Conformance, assert_same_bits, check_pairs
from tests.kernels.inputs import INPUTS, make_rows
from tests.kernels.processes import run_python


@pytest.fixture(params=available_targets())
def backend(request):
    return CpuBackend(threads=2, target=request.param)


class TestCpu(Conformance):
    pass


@pytest.mark.parametrize(("n", "d"), [(10, 400_003), (150, 20_001)])
def test_results_ignore_the_thread_count(backend, n, d):
    rows = make_rows("a row of 1e30", n, d)
    one, many = CpuBackend(1, backend.target), CpuBackend(5, backend.target)
    assert_same_bits(one, one.matrix(rows), many, many.matrix(rows))


@pytest.mark.parametrize("primitive", PRIMITIVES)
def test_threads_agree_on_the_first_non_finite_row(primitive):
    backend, rows = CpuBackend(4), np.zeros((8, 300_000), np.float32)
    rows[5, 0] = rows[2, -1] = np.nan
    with pytest.raises(NonFiniteRow, match="row 2"):
        PRIMITIVES[primitive](backend, backend.matrix(rows))


@pytest.mark.parametrize("name", INPUTS)
def test_pairs_across_panels_of_rows(backend, name):
    check_pairs(backend, make_rows(name, 203, 40))


def test_distances_hold_at_every_degree_of_cancellation(backend):
    """Equal values along a row make every rounding error point the same way."""
    values = np.concatenate([np.zeros(40), 1.1 + np.geomspace(1e-6, 3, 39)], dtype=np.float32)
    check_pairs(backend, values[:, None].repeat(1024, axis=1))


def test_identical_rows_tie_exactly_in_any_panel(backend):
    rows = make_rows("normal", 400, 600)
    rows[::7] = 9 * rows[1] + 1e-3 * rows[::7]
    rows[[200, 399]], rows[[201, 398]] = rows[0], rows[2]
    distances = backend.matrix(rows).squared_distances
    np.testing.assert_array_equal(distances[[200, 399, 201, 398]], distances[[0, 0, 2, 2]])


def test_the_median_is_exact_in_the_rare_columns_where_a_group_drops_it():
    n, d = 1024, 16_000
    rows = np.tile(np.arange(n, dtype=np.float32), (d, 1))
    rows = np.random.default_rng(n).permuted(rows, axis=1).T.copy()
    assert (CpuBackend().matrix(rows).median() == (n - 1) / 2).all()


def test_networks_sort_every_input_of_zeros_and_ones(backend):
    """A comparator network that does so sorts anything."""
    for n in range(1, 17):
        rows = (np.arange(2**n) >> np.arange(n)[:, None] & 1).astype(np.float32)
        matrix = backend.matrix(rows)
        np.testing.assert_array_equal([matrix.ranked_value(i) for i in range(n)], np.sort(rows, 0))


def test_every_rank_for_every_merge_shape():
    backend = CpuBackend(1)
    for n in [*range(17, 140), 255, 256, 257, 530]:
        rows = make_rows("normal", n, 32, seed=n)
        ranks = backend.bind(rows).order_statistics([(i, i + 1) for i in range(n)], 0, None)
        np.testing.assert_array_equal(ranks, np.sort(rows, axis=0))
        median = backend.matrix(rows).median()
        np.testing.assert_array_equal(median, np.median(rows.astype(float), axis=0).astype("f4"))


def test_the_floor_reads_every_value(backend):
    rows = np.zeros((7, 200_003), np.uint32)
    for bit, column in enumerate(np.linspace(0, 200_002, 28, dtype=int)):
        rows[bit % 7, column] = 1 << bit
    assert backend.matrix(rows.view(np.float32)).read() == 2**28 - 1


def test_more_values_than_a_32_bit_index_reaches():
    backend, n, d = CpuBackend(), 32, 2**26 + 5
    row = np.zeros(d, np.float32)
    row[[0, -1]] = 2, 3
    matrix = backend.matrix([row] * n)
    assert matrix.n * matrix.d > 2**31
    assert matrix.squared_norms.tolist() == [13] * n
    assert matrix.median()[[0, 1, -1]].tolist() == [2, 0, 3]


@pytest.mark.heavy
def test_a_row_longer_than_a_32_bit_index_reaches():
    backend, row = CpuBackend(), np.zeros(2**31 + 21, np.float32)  # untouched, so never resident
    row[-30] = row[-1] = 2
    assert backend.matrix([row, row]).gram.tolist() == [[8, 8], [8, 8]]
    row[-10] = np.inf
    assert backend.first_non_finite(row) == 2**31 + 11


@pytest.mark.heavy
def test_pairs_of_ten_thousand_rows():
    rows = make_rows("ties", 10_000, 3)
    distances = CpuBackend().matrix(rows).squared_distances
    for i in range(0, 10_000, 101):
        np.testing.assert_array_equal(distances[i], np.square(rows - rows[i]).sum(axis=1))


@pytest.mark.parametrize(
    "rows",
    [
        [],
        [np.zeros(3, np.float32), np.zeros(4, np.float32)],
        np.zeros((2, 3), np.float64),
        np.zeros((2, 3), ">f4"),
        np.zeros((2, 6), np.float32)[:, ::2],
        np.zeros((2, 3, 1), np.float32),
    ],
)
def test_unusable_rows_are_refused(rows):
    with pytest.raises(ValueError, match="row"):
        CpuBackend().matrix(rows)


@pytest.mark.parametrize(
    "call",
    [
        lambda matrix: matrix.trimmed_mean(2),
        lambda matrix: matrix.ranked_value(4),
        lambda matrix: matrix.mean_around_median(0),
        lambda matrix: matrix.mean_around_median(5),
        lambda matrix: matrix.weighted_sum([1, 2]),
        lambda matrix: matrix.matvec(np.zeros(2, np.float32)),
    ],
)
def test_arguments_that_do_not_fit_are_refused(call):
    with pytest.raises(ValueError, match=r"row|value"):
        call(CpuBackend().matrix(np.zeros((4, 3), np.float32)))


def test_settings_are_checked():
    with pytest.raises(ConfigError, match=r"valid choices: .*baseline"):
        CpuBackend(target="sve")
    with pytest.raises(ConfigError, match="at least 1"):
        CpuBackend(threads=0)
    assert CpuBackend(1, "baseline").describe() == "cpu: baseline kernels, 1 thread"


def test_an_install_without_the_extension_says_how_to_get_it():
    output = run_python("""
import sys
from fedserve.errors import DeviceError
sys.modules["fedserve.kernels._native"] = None
try:
    import fedserve.kernels.cpu
except DeviceError as error:
    print(error)
""")
    assert "compiled kernels are missing" in output
    assert "C++ compiler" in output


@pytest.mark.parametrize("imports", ["torch, fedserve.kernels.cpu", "fedserve.kernels.cpu, torch"])
def test_threads_work_beside_torch_and_after_a_fork(imports):
    run_python(f"""
import os, {imports}
backend = fedserve.kernels.cpu.CpuBackend(2)
rows = torch.randn(9, 300_000)
expected = rows.median(dim=0).values.numpy()
def agrees():
    return (backend.matrix([backend.from_torch(row) for row in rows]).median() == expected).all()
assert agrees()
if os.fork() == 0:
    os._exit(0 if agrees() else 1)
assert os.wait()[1] == 0
vector = backend.from_torch(rows[0])
assert backend.to_torch(vector).data_ptr() == rows.data_ptr()
""")
