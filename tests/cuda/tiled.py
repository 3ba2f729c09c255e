"""The conformance suite for rows that cross to the card in tiles; emulated or real."""

from pathlib import Path

import numpy as np
import pytest

from bench.harness import filled
from fedserve.errors import NonFiniteRow
from fedserve.kernels.cuda.backend import CudaBackend
from fedserve.kernels.cuda.host_store import HostRow, HostRowStore
from tests.kernels.conformance import PRIMITIVES, Conformance, assert_same_bits, host_row, on
from tests.kernels.inputs import make_rows


def shrink_tiles(monkeypatch, rows, columns):
    monkeypatch.setattr("fedserve.kernels.cuda.room.TILE_BYTES", 4 * rows * columns)


def leave_no_room(monkeypatch):
    for module in ("backend", "tiles"):
        monkeypatch.setattr(f"fedserve.kernels.cuda.{module}.has_room", lambda *_: False)


def in_store(backend, rows, budget, folder):
    store = backend.row_store(*rows.shape, memory_budget=budget, spill_dir=folder)
    return backend.matrix(filled(store, rows))


class _RowsOnHost(CudaBackend):
    """The suite makes its matrices of 2-D arrays, whose rows this moves to the host."""

    def matrix(self, rows):
        if getattr(rows, "ndim", 1) == 2:
            rows = filled(HostRowStore(*rows.shape, None, Path()), self.to_host(rows))
        return super().matrix(rows)


class TiledConformance(Conformance):
    """Subclass it with a `card` fixture: a CUDA back end."""

    row_counts = (1, 2, 3, 13, 33, 129)
    large_row_counts = (513,)
    column_counts = (1, 255, 256, 257, 513, 2049)
    awkward_shapes = ((5, 700), (37, 70))
    examples = 4

    @pytest.fixture(autouse=True)
    def small_tiles(self, monkeypatch):
        shrink_tiles(monkeypatch, 6, 256)

    @pytest.fixture
    def backend(self, card, monkeypatch):
        leave_no_room(monkeypatch)
        return _RowsOnHost(card.card.cupy, card.card.index)

    @pytest.mark.parametrize("name", ["normal", "a row of 1e30"])
    def test_no_bit_depends_on_where_there_was_room(self, card, tmp_path, name):
        rows = make_rows(name, 9, 700)
        resident = in_store(card, rows, None, tmp_path)
        assert not isinstance(resident.held[0], HostRow)
        spilled = in_store(card, rows, 4 * rows[0].nbytes, tmp_path)
        assert isinstance(spilled.held[0], HostRow)
        groups, factors, extra = np.tri(9, dtype=bool), np.linspace(0, 1, 9), resident.held[0]
        for derive in (
            lambda matrix: matrix,
            lambda matrix: matrix.means_of(groups),
            lambda matrix: matrix.scaled(np.where(factors, 1, 0.5)),
            lambda matrix: matrix.scaled(factors).joined(extra).columns(5, 600),
        ):
            assert_same_bits(card, derive(resident), card, derive(spilled))

    def test_values_of_single_columns_are_those_of_the_whole_matrix(self, backend, card):
        rows = make_rows("mixed scales", 11, 700)
        for name in ("median", "trimmed mean", "mean around median", "weighted sum"):
            tiled, whole = (PRIMITIVES[name](each, on(each, rows)) for each in (backend, card))
            assert tiled.tobytes() == whole.tobytes(), name

    @pytest.mark.parametrize("primitive", PRIMITIVES)
    def test_the_first_bad_row_is_named_though_a_later_one_shows_first(self, backend, primitive):
        rows = make_rows("normal", 6, 700)
        rows[4, 0] = rows[2, 300] = rows[3, 699] = np.nan
        with pytest.raises(NonFiniteRow, match="row 2"):
            PRIMITIVES[primitive](backend, on(backend, rows))

    def test_a_second_matrix_goes_to_the_host_if_the_card_is_full(self, card, monkeypatch):
        rows, groups = make_rows("normal", 6, 700), np.tri(6, dtype=bool)
        matrix = card.matrix(list(card.from_host(rows)))
        with_room = matrix.means_of(groups).joined(matrix.held[1])
        leave_no_room(monkeypatch)
        without = matrix.means_of(groups).joined(matrix.held[1])
        assert {isinstance(row, HostRow) for row in with_room.held} == {False}
        assert {isinstance(row, HostRow) for row in without.held} == {True}
        assert_same_bits(card, with_room, card, without)

    @pytest.mark.parametrize("budget", [0, 3000])
    def test_a_stale_row_is_scaled_where_it_lies(self, card, tmp_path, budget):
        rows = make_rows("normal", 2, 700)
        matrix = in_store(card, rows, budget, tmp_path)
        row = matrix.held[0]
        row *= np.float32(0.5)
        assert np.array_equal(card.to_host(matrix.weighted_sum([2, 0])), rows[0])
        assert np.array_equal(host_row(card, row[3:]), rows[0, 3:] / 2)

    def test_no_tile_is_cut_from_a_wrong_array(self, backend):
        matrix = on(backend, np.ones((2, 700)))
        with pytest.raises(ValueError, match="700 contiguous float32 values"):
            matrix.matvec(backend.from_host(np.ones(701)))
        with pytest.raises(ValueError, match="700 contiguous float32 values"):
            backend.matrix([matrix.held[0], matrix.held[1][1:]])
