"""Servers on their own clock, with clients in threads and processes."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import fedserve
from fedserve.rules.base import Outcome, Rule
from tests.server.harness import (
    fedserve_command,
    free_port,
    live_server,
    serving,
    small_model,
    take_part,
    wait_for,
)

SITE = """
import sys, time
import numpy as np
import fedserve

model = {"weight": np.ones((4, 8), np.float32), "bias": np.ones(4, np.float32)}
with fedserve.Client(sys.argv[1], client_id=sys.argv[2]) as client:
    for round_ in client.rounds(model):
        print("training", round_.number, flush=True)
        time.sleep(float(sys.argv[3]))
        model["bias"] += round_.config.get("step", 1)
        round_.submit(num_examples=5)
heavy = {"torch", "pydantic", "fedserve.kernels._native"} & set(sys.modules)
print("final", model["bias"][0], *heavy)
"""


@pytest.fixture
def start_site():
    processes = []

    def start(address, name, training_seconds=0):
        command = [sys.executable, "-c", SITE, address, name, str(training_seconds)]
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def test_serve_from_a_weights_file_to_an_exported_model(tmp_path, start_site):
    address, config = f"127.0.0.1:{free_port()}", tmp_path / "server.toml"
    save_file(small_model(), tmp_path / "initial.safetensors")
    config.write_text(
        f'[server]\nlisten = "{address}"\nhttp = false\n[run]\nweights = "initial.safetensors"\n'
        "rounds = 3\nclients_per_round = 2\nconfig = { step = 0.5 }\n"
    )
    sites = [start_site(address, name) for name in "ab"]  # before there is a server
    with serving(config, "--exit-when-done") as server:
        for site in sites:
            assert site.communicate(timeout=60)[0].splitlines() == [
                *("training 1", "training 2", "training 3"),
                "final 1.5",
            ]
        assert server.wait(60) == 0
    assert fedserve_command("export", "state", "out.safetensors", cwd=tmp_path).returncode == 0
    assert (load_file(tmp_path / "out.safetensors")["bias"] == 1.5).all()


def test_one_dies_and_one_hangs_then_all_die(start_site):
    with live_server(
        clients_per_round=4, min_clients=2, deadline_seconds=3, start_wait_seconds=60
    ) as server:
        dying, hanging = (start_site(server.address, name, 600) for name in ("dies", "hangs"))
        good = [start_site(server.address, name) for name in "ab"]
        assert dying.stdout.readline() == hanging.stdout.readline() == "training 1\n"
        dying.kill()
        run = server.app.host.runs["default"]
        wait_for(lambda: run.snapshot().open_round.awaited == ["dies", "hangs"])
        for process in good:
            os.kill(process.pid, signal.SIGSTOP)
        (first,) = wait_for(server.history)
        assert first.status == "committed"
        assert [row.status for row in first.clients] == ["accepted"] * 2 + ["missing"] * 2
        newcomers = [start_site(server.address, name, 600) for name in "wxyz"]
        wait_for(lambda: getattr(run.snapshot().open_round, "number", 0) == 2)
        for process in [*good, *newcomers]:
            process.kill()
        assert wait_for(lambda: server.history()[1:])[0].status == "abandoned"
        assert (server.weights()["bias"] == 1).all()


def test_abandoned_rounds_do_not_count_and_numbers_are_not_reused():
    def train(round_):
        if round_.number != 2:  # going on without a submit declines
            round_.submit(1, np.ones(36))

    with live_server(clients_per_round=1, rounds=2) as server:
        take_part(server, "a", train)
        server.wait(30)
        history = [(record.number, record.status) for record in server.history()]
        assert history == [(1, "committed"), (2, "abandoned"), (3, "committed")]


def test_a_client_that_leaves_does_not_hold_the_round_up():
    def crash(_):
        raise RuntimeError("patient 4711 has no scan")

    with live_server(clients_per_round=2, min_clients=1, rounds=1, start_wait_seconds=60) as server:
        with ThreadPoolExecutor() as pool:
            crashed = pool.submit(take_part, server, "a", crash)
            take_part(server, "b", lambda round_: round_.submit(1, np.ones(36)))
        assert isinstance(crashed.exception(), RuntimeError)
        left = server.history()[0].clients[0]
        assert (left.status, left.reason) == ("failed", "it raised RuntimeError")


def test_buffered_mode_discounts_stale_updates_and_never_waits_for_the_slow():
    slow_has_started, slow_may_finish = threading.Event(), threading.Event()

    def slow(round_):
        slow_has_started.set()
        slow_may_finish.wait(60)
        round_.submit(1000, np.ones(36))

    def quick(round_):
        slow_has_started.wait(60)
        if round_.number >= 3:
            slow_may_finish.set()
            time.sleep(0.1)
        round_.submit(1, np.ones(36))

    run = {
        "rule": "fedavg",
        "clients_per_round": 3,
        "buffer_size": 2,
        "max_staleness": 50,
        "rounds": 12,
    }
    with live_server(**run, start_wait_seconds=60) as server, ThreadPoolExecutor() as pool:
        list(pool.map(take_part, itertools.repeat(server), "abs", [quick, quick, slow]))
        used = [[c for c in r.clients if c.status == "accepted"] for r in server.history()]
        assert [len(clients) for clients in used] == [2] * 12
        assert next(c for clients in used for c in clients if c.client_id == "s").staleness >= 2
        expected = sum((1 + c.staleness) ** -0.5 / 2 for clients in used for c in clients)
        assert server.weights()["bias"] == pytest.approx(expected, rel=1e-5)


class BreaksInRoundTwo(Rule):
    def aggregate(self, updates, context):
        return Outcome(updates.median() * (1 // (2 - context.number)), "breaks")


def test_a_failing_rule_fails_the_run_and_loses_nothing():
    with live_server(rule=f"{__name__}:BreaksInRoundTwo", clients_per_round=1, rounds=3) as server:
        with pytest.raises(fedserve.ConnectionFailed):
            take_part(server, "a", lambda round_: round_.submit(1, np.ones(36)))
        with pytest.raises(fedserve.FedserveError, match="ZeroDivisionError"):
            server.wait(30)
        assert (server.weights()["bias"] == 1).all()
