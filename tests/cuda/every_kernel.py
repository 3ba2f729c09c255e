"""Launches every kernel on small, ragged inputs: the program that compute-sanitizer watches."""

from pathlib import Path

from fedserve.kernels.cuda.catalogue import NETWORK_SIZES
from tests.kernels import reference
from tests.kernels.conformance import check_linear, check_order_statistics, check_pairs, on
from tests.kernels.inputs import make_rows


def launch_every_kernel(backend):
    for size in NETWORK_SIZES:
        for d in (132, 135):  # aligned rows, and not
            rows = make_rows("normal", size - 1, d)
            median = backend.to_host(on(backend, rows).median())
            reference.check_trimmed_mean(median, rows, (size - 2) // 2)
    for n, d in [(3, 1027), (7, 516), (9, 513), (11, 1284), (14, 771), (35, 643)]:
        rows = make_rows("a row of 1e30", n, d)
        check_pairs(backend, rows)
        check_linear(backend, rows)
    check_order_statistics(backend, make_rows("normal", 130, 70))
    store = backend.row_store(1, 35, memory_budget=None, spill_dir=Path())
    store.write(0, 0, make_rows("normal", 1, 35)[0].data)
    for bits in (8, 4):
        assert store.decode(0, slice(0, 35), memoryview(bytes(2 + 8 * bits)), bits)
    assert backend.first_non_finite(store.row(0)) is None
    store.close()


if __name__ == "__main__":
    import cupy

    from fedserve.kernels.cuda import card
    from fedserve.kernels.cuda.backend import CudaBackend

    cupy.cuda.set_allocator(None)  # inside CuPy's pool, an overrun would go unseen
    card.TARGET_BLOCKS = 1  # so that each block's pipeline runs through several tiles
    launch_every_kernel(CudaBackend(cupy, 0))
