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


class Reporting(NumPyClient):
    def get_parameters(self, config):
        return [np.zeros(1, np.float32), np.full(3, 10, np.float32)]

    def fit(self, parameters, config):
        return [array + config["step"] for array in parameters], 7, {"loss": 2, "note": "text"}

    def evaluate(self, parameters, config):
        return -float(parameters[0][0]), 5, {"own": float(parameters[1][0])}


def test_metrics_are_forwarded_and_local_arrays_stay_the_clients():
    with fedserve.Server(
        RUN | {"local": ["head"]}, task=fedserve.Task(zeros(["body", "head"]))
    ) as server:
        run_numpy_client(Reporting(), server.address, client_id="a")
        assert [record.metrics for record in server.history()] == [
            {"loss": 0, "own": 10, "train_loss": 2},
            {"loss": -0.5, "own": 10.5, "train_loss": 2},
            {"loss": -1, "own": 11},
        ]
