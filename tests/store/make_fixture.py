"""Writes the current format's fixture: `python -m tests.store.make_fixture`.

Run it once for each new format, and keep the older fixtures: every release must open them all.
"""

import json
import shutil
import sys
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import ml_dtypes
import numpy as np

import fedserve
from fedserve.client.connection import Connection
from fedserve.store.database import FORMAT_VERSION
from fedserve.store.writer import RunWriter
from tests.server.harness import Federation, names
from tests.store.runs import site_index, stored

FIXTURES = Path(__file__).with_name("fixtures")
RUN = {
    "rule": "foolsgold",
    "optimizer": "fedadam",
    "clients_per_round": 3,
    "keep_checkpoints": 3,
    "frozen": ["table"],
    "tied": [["embedding", "head"]],
    "config": {"learning_rate": 0.1},
}


def make_model():
    embedding = np.ones((2, 3), ml_dtypes.bfloat16)
    return {
        "embedding": embedding,
        "head": embedding,
        "weight": np.zeros(4, np.float32),
        "precise": np.full(2, 1 / 3),
        "norm.running_var": np.ones(2, np.float32),
        "norm.count": np.array(1000),
        "table": np.arange(3, dtype=np.float16),
    }


@contextmanager
def serving(state_dir):
    settings = {"state_dir": state_dir, "roster": dict.fromkeys(names(3)), "device": "cpu"}
    with (
        fedserve.Server(RUN, task=fedserve.Task(make_model()), stepped=True, **settings) as server,
        closing(Connection(server.address)) as connection,
    ):
        yield Federation(server, connection, make_model, 3)


def answer(sites, index):
    """With an update that needs no random generator."""
    round_ = sites.clients[index].receive(sites.models[index])
    columns = np.arange(len(round_.update()))
    round_.submit(5, (columns * (index + 2) + round_.number) % 7 / 8 - 0.375)


def finish_round(sites):
    for name in sites.server.app.host.runs["default"].snapshot().open_round.awaited:
        answer(sites, site_index(name))
    return sites.server.close_round()


def values(tensors):
    return {name: tensor.astype(np.float64).tolist() for name, tensor in sorted(tensors.items())}


def summary(state_dir):
    """What a reader must find, in a form that does not depend on the format."""
    with stored(state_dir) as run:
        history = [
            [record.number, record.status, [client.weight for client in record.clients]]
            for record in run.history()
        ]
        kept = {
            str(number): {
                "model": values(run.kept_model(number)[1].tensors()),
                **{
                    key: values(run.blob(key, number))
                    for key in sorted(run.contents(number).keys() - {"model", "frozen"})
                },
            }
            for number in run.kept_rounds()
        }
    return {"history": history, "kept": kept}


def main():
    folder = FIXTURES / f"format-{FORMAT_VERSION}"
    if folder.exists():
        sys.exit(f"{folder} exists, and a released format's fixture never changes")
    with TemporaryDirectory() as scratch:
        state = Path(scratch)
        with serving(state) as sites:
            for _ in range(3):
                sites.server.open_round()
                finish_round(sites)
        with RunWriter(state / "runs/default") as run:
            run.rollback(2, "the operator returned to round 2")
        with serving(state) as sites:
            sites.server.open_round()
            sites.server.close_round()  # abandoned
            sites.server.open_round()
            finish_round(sites)
            sites.server.open_round()
            answer(sites, 0)
            sites.clients[0].close()  # so its update is held
        shutil.copytree(state / "runs", folder / "runs", ignore=shutil.ignore_patterns("rolled-*"))
        expected = {"stored": summary(state)}
        with serving(state) as sites:
            finish_round(sites)
            expected["next model"] = values(sites.server.weights())
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
