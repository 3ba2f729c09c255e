import pytest

from tests.cuda.device import backend_or_skip

BACKEND = backend_or_skip()

from tests.cuda.test_engine import EngineRounds  # noqa: E402  (loads PyTorch)


@pytest.fixture
def backend():
    return BACKEND


class TestDeviceEngine(EngineRounds):
    pass
