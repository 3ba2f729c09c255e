"""Three rounds under "auto", with a CUDA error in the second that lasts until the process ends."""

import logging
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import torch

import fedserve
from tests.cuda.rounds import small_task
from tests.server.harness import names


def fail_an_assertion_on_the_card():
    with suppress(RuntimeError):
        torch.zeros(1, device="cuda")[torch.tensor([1], device="cuda")].item()


def play(rule):
    """Each round's status."""
    together = threading.Barrier(3, fail_an_assertion_on_the_card)
    has_spoilt = threading.Event()

    def site(name, model):
        with fedserve.Client(server.address, name, patience_seconds=10) as client:
            for round_ in client.rounds(model):
                if round_.number == 2 and not has_spoilt.is_set():
                    together.wait(30)
                    has_spoilt.set()
                noise = np.random.default_rng(int(name[-1])).random(len(round_.update()))
                round_.submit(32, 1e-3 * noise)

    run = {"rule": rule, "rounds": 3, "clients_per_round": 3, "min_clients": 3}
    models = [small_task().model for _ in range(3)]
    with fedserve.Server(run, task=small_task(), device="auto") as server:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(site, names(3), models))
        server.wait(30)
        return [record.status for record in server.history()]


if __name__ == "__main__":
    logging.basicConfig(level="INFO")
    print(*play(sys.argv[1]))
