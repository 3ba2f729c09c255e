import numpy as np
import pytest
from flwr.client import NumPyClient
from safetensors.numpy import save_file

import fedserve
from fedserve.flower import run_numpy_client


class AddsItsPosition(NumPyClient):
    def fit(self, parameters, config):
        step = np.nan if config["server_round"] == 1 else config["step"]
        return [array + step * position for position, array in enumerate(parameters)], 7, {}


RUN = {"clients_per_round": 1, "rounds": 2, "config": {"step": 0.5}}


def zeros(names):
    return {name: np.zeros(1, np.float32) for name in names}


def trained(server, **options):
    run_numpy_client(AddsItsPosition(), server.address, client_id="a", **options)
    return {name: values[0] for name, values in server.weights().items()}


def test_arrays_come_in_the_order_of_the_servers_model():
    with fedserve.Server(RUN, task=fedserve.Task(zeros("zya"))) as server:
        assert trained(server) == {"z": 0, "y": 1, "a": 2}


def test_numbered_weights_come_in_numeric_order(tmp_path):
    save_file(zeros(map(str, range(12))), tmp_path / "w.safetensors")
    with fedserve.Server(RUN | {"weights": tmp_path / "w.safetensors"}) as server:
        assert trained(server) == {str(index): index for index in range(12)}


def test_the_order_of_named_weights_is_never_guessed(tmp_path):
    save_file(zeros("ab"), tmp_path / "w.safetensors")
    with fedserve.Server(RUN | {"weights": tmp_path / "w.safetensors"}) as server:
        with pytest.raises(fedserve.ConfigError, match="pass names="):
            trained(server)
        assert trained(server, names=["b", "a"]) == {"b": 0, "a": 1}
