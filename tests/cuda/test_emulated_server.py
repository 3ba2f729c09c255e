import numpy as np
import pytest

import fedserve
from fedserve.errors import DeviceError
from fedserve.kernels.cuda.backend import CudaBackend
from fedserve.wire.chunks import frame
from tests.cuda.rounds import ServerRounds
from tests.cuda.shim.cupy import EmulatedCupy
from tests.server.harness import federation, small_model


def emulated(gpu):
    backend = CudaBackend(gpu, len(gpu.cards) - 1)
    backend.name = "cpu"  # where PyTorch finds the emulated card's memory
    return backend


@pytest.fixture
def backend(gpu):
    return emulated(gpu)


class TestEmulatedServer(ServerRounds):
    pass


def test_a_card_that_is_too_small_stops_the_server_at_start():
    small = emulated(EmulatedCupy(free_bytes=1 << 20))
    server = fedserve.Server({}, task=fedserve.Task(small_model()), backend=small)
    with pytest.raises(DeviceError, match=r'1\.0 MiB free; .* device = "cpu"'), server:
        pass


@pytest.mark.parametrize("kernel", ["network_means", "first_non_finite"])
def test_a_device_error_in_mid_round_loses_nothing_committed(backend, gpu, tmp_path, kernel):
    """In the rule, and in an upload. The run then goes on from disk, on the CPU."""
    with federation(settings={"backend": backend, "state_dir": tmp_path}, rule="median") as f:
        f.play([1, 2, 3])
        gpu.fail_at = kernel
        with pytest.raises(Exception, match="illegal memory access"):
            for round_ in f.open():
                header, parts = round_.encode(1, np.full_like(round_.update(), 7))
                f.connection.upload(header, frame(parts))
            f.server.close_round()
    with federation(settings={"state_dir": tmp_path}, rule="median") as f:
        assert (f.server.weights()["weight"] == 2).all()
        for client, model, value in zip(f.clients, f.models, [4, 5, 6], strict=True):
            round_ = client.receive(model)  # the interrupted round is open again
            round_.submit(1, np.full_like(round_.update(), value))
        assert f.server.close_round().status == "committed"
        assert (f.server.weights()["weight"] == 7).all()
