"""`guard` inside a real server."""

import numpy as np

from fedserve.tasks.training import train_sgd
from tests.rules.federation import SHARD, blobs, make_task
from tests.server.harness import federation


def play(sites, boost):
    for site, (round_, model) in enumerate(zip(sites.open(), sites.models, strict=True)):
        train_sgd(model, *blobs(SHARD, seed=[round_.number, site]), round_.config)
        round_.submit(SHARD, round_.update() * np.float32(boost if site == 0 else 1))
    return sites.server.close_round()


def test_guard_is_the_default_explains_itself_and_remembers_across_a_restart(tmp_path):
    def served():
        settings = {"state_dir": tmp_path / "state"}
        return federation(4, lambda: make_task().model, make_task(), settings)

    with served() as sites:
        record = play(sites, boost=-100)
    assert (record.chosen, record.estimated_attackers) == ("guard", 1)
    assert [client.standing for client in record.clients] == ["suspect", *["trusted"] * 3]
    assert record.clients[0].weight == 0 and "times as long" in record.clients[0].reason

    with served() as sites:
        record = play(sites, boost=-100)
        assert (record.number, record.status) == (2, "committed")
    with served() as sites:
        record = play(sites, boost=1)
    assert record.clients[0].standing == "excluded" and record.clients[0].weight == 0


def test_a_stored_run_keeps_the_default_that_it_began_with(tmp_path):
    for task in make_task(validation=None), make_task():
        with federation(4, lambda: make_task().model, task, {"state_dir": tmp_path}) as sites:
            assert play(sites, boost=1).rule == "screened-mean"
