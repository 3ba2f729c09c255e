import sys

import pytest

from fedserve.kernels.cuda import checked_backend
from tests.cuda.shim.cupy import EmulatedCupy


@pytest.fixture
def gpu(monkeypatch):
    """Two emulated cards, which `import cupy` finds."""
    emulated = EmulatedCupy(cards=2)
    monkeypatch.setitem(sys.modules, "cupy", emulated)
    checked_backend.cache_clear()
    yield emulated
    checked_backend.cache_clear()
