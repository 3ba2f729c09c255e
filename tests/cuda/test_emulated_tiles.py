"""Rows that cross to the emulated card in tiles, and what that asks of its memory."""

import tracemalloc

import numpy as np
import pytest

from fedserve.kernels.cuda.backend import CudaBackend
from fedserve.kernels.cuda.host_store import HostRow
from tests.cuda.tiled import TiledConformance, in_store, shrink_tiles
from tests.kernels.inputs import make_rows


@pytest.fixture
def card(gpu):
    return CudaBackend(gpu, 1)


class TestEmulatedTiles(TiledConformance):
    pass


@pytest.mark.parametrize(("free_mib", "is_on_host"), [(256 + 16 + 2 + 101, False), (300, True)])
def test_rows_stay_on_the_host_only_if_they_must(
    card, gpu, monkeypatch, tmp_path, free_mib, is_on_host
):
    """Each row takes 1 MiB, and so does a tile."""
    shrink_tiles(monkeypatch, 1, 1 << 18)
    gpu.free_bytes = free_mib << 20
    store = card.row_store(100, 1 << 18, memory_budget=None, spill_dir=tmp_path)
    assert isinstance(store.row(0), HostRow) == is_on_host


def test_the_card_never_holds_much_more_than_a_tile(card, monkeypatch, tmp_path):
    """The emulated card's arrays are traced, and a store's mapped memory is not."""
    shrink_tiles(monkeypatch, 24, 1024)
    rows = make_rows("normal", 24, 30_000)
    matrix = in_store(card, rows, 0, tmp_path)
    matrix.columns(0, 9).weighted_sum(np.ones(24))  # builds the kernel
    tracemalloc.start()
    try:
        means = matrix.means_of(np.eye(24, dtype=bool)).weighted_sum(np.eye(24)[5])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < rows.nbytes / 4 and np.array_equal(card.to_host(means), rows[5])


def test_a_row_crosses_once_and_only_if_it_is_read(card, gpu, tmp_path):
    rows = make_rows("normal", 6, 5000)
    matrix = in_store(card, rows, 0, tmp_path)

    def rows_sent_by(work):
        gpu.bytes_from_host = 0
        work()
        return round(gpu.bytes_from_host / rows[0].nbytes)

    assert rows_sent_by(lambda: matrix.prefetch([1, 2], np.ones(6), distances=True)) == 6
    assert rows_sent_by(lambda: (matrix.squared_distances, matrix.median())) == 0
    assert rows_sent_by(lambda: matrix.weighted_sum([0, 1, 0, 0, 1, 0])) == 2
    assert rows_sent_by(lambda: matrix.joined(matrix.median())) == 0
