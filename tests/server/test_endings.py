"""A site's loop ends with the final model or raises, and a fruitless run stops asking for work."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fedserve
from fedserve.client import retry
from fedserve.runs.setbacks import STALL_AFTER_ROUNDS
from tests.ops.harness import cli, write_weights
from tests.server.harness import free_port, live_server, serving, small_model, wait_for
from tests.server.proxy import relay


@pytest.mark.parametrize("link_recovers", [True, False])
def test_a_link_that_cuts_the_final_download(link_recovers):
    model, faulty = {"w": np.zeros(1 << 20, np.float32)}, threading.Event()
    run = {"rounds": 1, "clients_per_round": 1}

    def take_part(address, patience):
        with fedserve.Client(address, "a", patience_seconds=patience) as client:
            for round_ in client.rounds(model):
                model["w"] += 50
                round_.submit(1, np.full(1 << 20, 2))
                faulty.set()

    with (
        fedserve.Server(run, task=fedserve.Task(model)) as server,
        relay(server.address, cuts=lambda size: faulty.is_set() and size > 2e5) as (address, made),
        ThreadPoolExecutor() as pool,
    ):
        loop = pool.submit(take_part, address, None if link_recovers else 1)
        if link_recovers:
            wait_for(lambda: len(made) > 4)
            faulty.clear()
            assert loop.result(60) is None and (model["w"] == 2).all()
        else:
            with pytest.raises(fedserve.ConnectionFailed, match="final model could not be fetched"):
                loop.result(60)


@pytest.fixture
def one_round(tmp_path):
    """The address and config of a run of one round, which does not wait long for its two sites."""
    address, config = f"127.0.0.1:{free_port()}", tmp_path / "fedserve.toml"
    config.write_text(
        f'[server]\nlisten = "{address}"\nhttp = false\nlimits.idle_seconds = 2\n'
        f'[run]\nweights = "{write_weights(tmp_path).name}"\nrounds = 1\nclients_per_round = 2\n'
        "min_clients = 1\ndeadline_seconds = 2\nstart_wait_seconds = 60\n"
    )
    return address, config


def final_bias(address, name, train=lambda: None):
    model = small_model()
    with fedserve.Client(address, name) as client:
        for round_ in client.rounds(model):
            train()
            model["bias"] += 50 if name == "slow" else 1
            round_.submit(1)
    return model["bias"][0]


@pytest.mark.heavy
def test_exit_when_done_waits_for_the_last_rounds_straggler(one_round):
    address, config = one_round
    with serving(config, "--exit-when-done") as server, ThreadPoolExecutor() as pool:
        quick = pool.submit(final_bias, address, "quick")
        assert final_bias(address, "slow", lambda: (quick.result(), time.sleep(2.5))) == 1
        assert server.wait(30) == 0
    assert "waiting for slow to fetch the final model" in config.with_suffix(".log").read_text()

    with serving(config, "--exit-when-done") as server:  # started again, though it is finished
        assert final_bias(address, "quick") == 1
        assert server.wait(60) == 0


def test_a_site_that_comes_back_after_the_server_has_gone_is_told(one_round, monkeypatch):
    monkeypatch.setattr(retry, "_RESTART_SECONDS", 1)
    address, config = one_round
    with serving(config, "--exit-when-done") as server, ThreadPoolExecutor() as pool:
        pool.submit(final_bias, address, "quick")
        with pytest.raises(fedserve.ConnectionFailed, match="probably finished its run and exited"):
            final_bias(address, "slow", lambda: server.wait(60))
        assert server.returncode == 0


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda round_: round_.submit(1), "the updates leave the model as it is"),
        (lambda round_: round_.decline("no GPU"), "min_clients is 1; a: no GPU"),
    ],
)
def test_a_run_whose_rounds_change_nothing_stalls_says_why_and_can_be_resumed(answer, cause):
    trained, mended = [], threading.Event()

    def take_part(address):
        with fedserve.Client(address, "a", patience_seconds=60) as client:
            for round_ in client.rounds(small_model()):
                trained.append(round_.number)
                round_.submit(1, np.ones(36)) if mended.is_set() else answer(round_)

    with live_server(clients_per_round=1, rounds=1) as server, ThreadPoolExecutor() as pool:
        loop = pool.submit(take_part, server.address)
        with pytest.raises(fedserve.FedserveError, match=f"stalled: 5 rounds in a row.*{cause}"):
            server.wait(60)
        time.sleep(2)  # longer than the pause before any earlier round
        assert len(trained) == STALL_AFTER_ROUNDS
        assert "stalled" in cli("status", server.state_dir)
        mended.set()
        cli("run", "resume", "--state", server.state_dir)
        loop.result(60)
        statuses = [record.status for record in server.history()]
    assert statuses == ["abandoned"] * STALL_AFTER_ROUNDS + ["committed"]
