"""A model that is one tensor of gigabytes. To save memory, its clients share one process."""

from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection as Pipe
from pathlib import Path

import numpy as np

from bench.rounds.contender import Job, hold
from bench.rounds.ours import Fedserve, site_name
from bench.rounds.processes import PATIENCE_SECONDS
from bench.rounds.workload import Workload, add_block, as_model, update_block
from fedserve.client.client import Client
from fedserve.client.connection import Connection
from fedserve.wire.federation_pb2 import Caller


def take_part_in_turn(pipe: Pipe, address: str, workload: Workload) -> None:
    connection, names = Connection(address), [site_name(site) for site in range(workload.n)]
    with ThreadPoolExecutor(workload.n) as pool:  # the round opens once all are there
        list(pool.map(connection.poll, [Caller(client_id=name) for name in names]))
    model = as_model(np.zeros(workload.d, np.float32), workload.tensors)
    while True:
        for site, name in enumerate(names):
            round_ = Client(connection, name).receive(model)
            assert round_
            if site == 0:
                hold(pipe, model.values())
            add_block(model.values(), update_block(site))
            round_.submit(num_examples=1)
            del round_  # it keeps the update


class Huge(Fedserve):
    """A single round, the server's first, with every update spilled to disk."""

    warm_up_rounds, fewest_rounds = 0, 1

    def __init__(self, d: int, folder: Path) -> None:
        server = {"memory_budget_mb": 1, "limits.idle_seconds": PATIENCE_SECONDS}
        super().__init__(Workload("median", 3, d, tensors=1), folder, server=server)

    def clients(self) -> list[Job]:
        return [(take_part_in_turn, self.server.address, self.workload)]
