"""The real card, for tests that need one."""

import pytest

from fedserve.errors import DeviceError
from fedserve.kernels.cuda import card_count, load_cupy
from fedserve.kernels.cuda.backend import CudaBackend


def backend_or_skip():
    """Not self-checked: a card that computes wrongly must fail the tests, not skip them."""
    try:
        card_count()
    except DeviceError:
        pytest.skip("no CUDA device", allow_module_level=True)
    return CudaBackend(load_cupy(), 0)
