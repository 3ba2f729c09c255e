import pytest
from fedserve.kernels.cuda.backend import CudaBackend
from tests.cuda.shim.cupy import EmulatedCupy
from tests.kernels.conformance import Conformance


@pytest.fixture
def backend():
    return CudaBackend(EmulatedCupy(cards=2), 1)


class TestEmulated(Conformance):
    pass
