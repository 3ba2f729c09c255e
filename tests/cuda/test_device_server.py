import pytest

from tests.cuda.device import backend_or_skip

BACKEND = backend_or_skip()

from tests.cuda.rounds import ServerRounds  # noqa: E402  (loads PyTorch and gRPC)


@pytest.fixture
def backend():
    return BACKEND


class TestDeviceServer(ServerRounds):
    pass
