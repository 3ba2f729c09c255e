"""On a real GPU, with the rows on the host."""

import numpy as np
import pytest

from tests.cuda.device import backend_or_skip

BACKEND = backend_or_skip()

from fedserve.kernels.cuda.room import tile_width  # noqa: E402
from tests.cuda.rounds import TiledRounds  # noqa: E402  (loads PyTorch and gRPC)
from tests.cuda.tiled import TiledConformance, in_store  # noqa: E402
from tests.kernels.conformance import assert_same_bits  # noqa: E402
from tests.kernels.inputs import make_rows  # noqa: E402


@pytest.fixture
def card():
    return BACKEND


@pytest.fixture
def backend():
    return BACKEND


class TestDeviceTiles(TiledConformance):
    pass


class TestDeviceServerInTiles(TiledRounds):
    pass


def test_tiles_of_their_real_size(backend, tmp_path):
    rows = make_rows("normal", 10, tile_width(10) + 1_000_003)
    on_card, on_host = (in_store(backend, rows, budget, tmp_path) for budget in (None, 100 << 20))
    assert_same_bits(backend, on_card, backend, on_host)
    whole = backend.matrix(backend.from_host(rows))
    assert np.array_equal(backend.to_host(on_host.median()), backend.to_host(whole.median()))
    np.testing.assert_allclose(on_host.squared_distances, whole.squared_distances, rtol=1e-5)
