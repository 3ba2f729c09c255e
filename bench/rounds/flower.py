"""Flower by its fastest path: `start_server`, its own strategies and its own NumPy clients.

The server has fedserve's allocator settings.
"""

import logging
import os
from contextlib import ExitStack, closing
from multiprocessing.connection import Connection as Pipe
from typing import Any

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")  # read on import

import flwr
from flwr.client import NumPyClient, start_client
from flwr.common import ndarrays_to_parameters
from flwr.server import Server, ServerConfig, SimpleClientManager, start_server, strategy

from bench.rounds.contender import Contender, Job, hold
from bench.rounds.processes import Helper, free_address, wait_until_listening
from bench.rounds.workload import Workload, add_block, make_task, update_block
from fedserve.rules.registry import default_f
from fedserve.server.allocator import keep_freed_memory


def _strategy(workload: Workload) -> Any:
    n, model = workload.n, make_task(workload.d, workload.tensors).model
    settings: dict[str, Any] = {
        "fraction_evaluate": 0.0,
        "min_fit_clients": n,
        "min_available_clients": n,
        "initial_parameters": ndarrays_to_parameters(list(model.values())),
    }
    if workload.rule == "krum":
        return strategy.Krum(num_malicious_clients=default_f(n), **settings)
    if workload.rule == "median":
        return strategy.FedMedian(**settings)
    return strategy.FedAvg(**settings)


def serve(_: Pipe, address: str, workload: Workload) -> None:
    keep_freed_memory()
    logging.disable(logging.WARNING)
    server = Server(client_manager=SimpleClientManager(), strategy=_strategy(workload))
    server.set_max_workers(workload.n)  # by default, only four more clients than cores at a time
    start_server(server_address=address, server=server, config=ServerConfig(num_rounds=1_000_000))


def take_part(pipe: Pipe, address: str, site: int) -> None:
    block = update_block(site)

    class Site(NumPyClient):
        def fit(self, parameters: Any, config: Any) -> Any:
            hold(pipe, parameters)
            add_block(parameters, block)
            return parameters, 1, {}

    logging.disable(logging.WARNING)
    os.environ["no_grpc_proxy"] = "127.0.0.1"  # noqa: SIM112  (gRPC reads it in lower case)
    start_client(server_address=address, client=Site().to_client(), insecure=True)


class Flower(Contender):
    name, role = f"Flower {flwr.__version__}", "peer"

    def start_server(self, stack: ExitStack, workload: Workload) -> int:
        self.address = free_address()
        server = stack.enter_context(closing(Helper(serve, self.address, workload)))
        wait_until_listening(self.address, server.failure)
        return server.pid

    def clients(self) -> list[Job]:
        return [(take_part, self.address_for(site), site) for site in range(self.workload.n)]
