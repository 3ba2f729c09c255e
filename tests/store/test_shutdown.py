import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import fedserve
from fedserve.client.connection import Connection
from fedserve.wire.chunks import frame
from tests.resilience.rig import Deployment, make_model, wait_for
from tests.store.runs import statuses, stored

VALUES = 1 << 22  # more than gRPC buffers, so the server must be reading before most of it is sent


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as pool:
        yield pool


def test_sigterm_lets_an_upload_finish_and_commits_its_round(tmp_path, pool):
    deployment = Deployment(tmp_path, VALUES)
    deployment.configure(rule="fedavg", clients_per_round=1)
    under_way, go_on = threading.Event(), threading.Event()

    def slowly(chunks):
        yield from chunks[:-1]
        under_way.set()
        go_on.wait(60)
        yield chunks[-1]

    with deployment.serving() as server, closing(Connection(deployment.address)) as link:
        model = make_model(VALUES)
        round_ = fedserve.Client(link, "site-0").receive(model)
        model["weight"] += 3
        header, parts = round_.encode(1)
        receipt = pool.submit(link.upload, header, slowly(list(frame(parts))))
        assert under_way.wait(60)
        server.terminate()
        wait_for(lambda: "shutting down" in deployment.log.read_text(), "the drain")
        go_on.set()
        assert receipt.result().accepted
        assert server.wait(60) == 0
    with stored(deployment.state_dir) as run:
        assert (run.kept_model()[1].floats == 3).all()


def test_sigterm_leaves_an_unfinished_round_for_the_next_start(tmp_path, pool):
    deployment = Deployment(tmp_path, 16)
    deployment.configure(rule="fedavg", clients_per_round=2, min_clients=2, rounds=1)
    models = [make_model(16), make_model(16)]
    with closing(Connection(deployment.address)) as link:
        clients = [fedserve.Client(link, f"site-{i}", patience_seconds=60) for i in range(2)]
        with deployment.serving() as server:
            early, late = pool.map(fedserve.Client.receive, clients, models)
            models[0]["weight"] += 1
            assert early.submit(1)
            server.terminate()
            assert server.wait(60) == 0
        assert statuses(deployment.state_dir) == []
        with deployment.serving():
            models[1]["weight"] += 3
            assert late.submit(1)
            assert list(pool.map(fedserve.Client.receive, clients, models)) == [None, None]
    assert statuses(deployment.state_dir) == ["committed"]
    assert all((model["weight"] == 2).all() for model in models)
