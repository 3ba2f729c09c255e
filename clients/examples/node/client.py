"""python client.py SITE [ADDRESS]: fits y = 3a - 2b + 1, as client.mjs does."""

import sys
from typing import Any

import numpy as np

import fedserve


def make_model() -> dict[str, Any]:
    return {"weight": np.zeros(2, np.float32), "bias": np.zeros(1, np.float32)}


def make_task() -> fedserve.Task:
    return fedserve.Task(make_model())


if __name__ == "__main__":
    site = int(sys.argv[1])
    address = sys.argv[2] if len(sys.argv) > 2 else "127.0.0.1:7040"
    inputs = np.random.default_rng(site).uniform(-1, 1, (100, 2))
    targets = inputs @ [3, -2] + 1
    model = make_model()
    with fedserve.Client(address, client_id=f"python-{site}") as client:
        for round_ in client.rounds(model):
            for _ in range(round_.config["steps"]):
                errors = inputs @ model["weight"] + model["bias"] - targets
                model["weight"] -= round_.config["learning_rate"] * errors @ inputs / len(errors)
                model["bias"] -= round_.config["learning_rate"] * errors.mean()
            round_.submit(num_examples=len(targets))
    print("model", *model["weight"], *model["bias"])
