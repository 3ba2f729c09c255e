import grpc
import numpy as np
import pytest

import fedserve
from fedserve.errors import DeviceError
from fedserve.wire.chunks import frame
from tests.cuda.rounds import ServerRounds, TiledRounds
from tests.cuda.shim.cupy import EmulatedCupy
from tests.cuda.test_engine import emulated
from tests.server.harness import federation, small_model


@pytest.fixture
def backend(gpu):
    return emulated(gpu)


class TestEmulatedServer(ServerRounds):
    pass


class TestEmulatedServerInTiles(TiledRounds):
    pass


def test_a_card_that_is_too_small_stops_the_server_at_start():
    small = emulated(EmulatedCupy(free_bytes=1 << 20))
    server = fedserve.Server({}, task=fedserve.Task(small_model()), backend=small)
    with pytest.raises(DeviceError, match=r'1\.0 MiB free; .* device = "cpu"'), server:
        pass


def fail_in_the_rule(f, gpu):
    gpu.fail_at = "network_means"
    with pytest.raises(DeviceError, match="illegal memory access"):
        f.play([7, 7, 7])


def fail_in_an_upload(f, gpu):
    round_ = f.open()[0]
    gpu._fault = "cudaErrorIllegalAddress: an illegal memory access was encountered"
    header, parts = round_.encode(1, round_.update())
    with pytest.raises(grpc.RpcError) as raised:
        f.connection.upload(header, frame(parts))
    assert raised.value.code() == grpc.StatusCode.UNAVAILABLE  # the client keeps its update


@pytest.mark.parametrize("fail", [fail_in_the_rule, fail_in_an_upload])
def test_a_device_error_in_mid_round_loses_nothing_committed(backend, gpu, tmp_path, fail):
    """The run then goes on from disk, on the CPU."""
    with federation(settings={"backend": backend, "state_dir": tmp_path}, rule="median") as f:
        f.play([1, 2, 3])
        fail(f, gpu)
    with federation(settings={"state_dir": tmp_path}, rule="median") as f:
        assert (f.server.weights()["weight"] == 2).all()
        for client, model, value in zip(f.clients, f.models, [4, 5, 6], strict=True):
            round_ = client.receive(model)  # the interrupted round is open again
            round_.submit(1, np.full_like(round_.update(), value))
        assert f.server.close_round().status == "committed"
        assert (f.server.weights()["weight"] == 7).all()
