"""A task's code may do in the server what it does in a script of its own."""

import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import fedserve
from tests.engine import masked
from tests.engine.masked import Masked, make_task, play
from tests.seeding.test_generators import draws, seed_globally
from tests.server.harness import federation, free_port, names, serving, small_model

loading, may_load = threading.Event(), threading.Event()


def slow_task():
    loading.set()
    assert may_load.wait(60)
    return fedserve.Task(small_model())


def test_a_run_that_is_loading_delays_no_other():
    def start_slow_run():
        with fedserve.Server({"task": f"{__name__}:slow_task"}):
            pass

    with federation(3, Masked, make_task()) as sites, ThreadPoolExecutor() as pool:
        slow = pool.submit(start_slow_run)
        assert loading.wait(60)
        assert play(sites).status == "committed" and not slow.done()
        may_load.set()
        slow.result()


def test_an_embedded_server_and_its_host_do_not_share_random_numbers():
    def evaluate(model):
        score = random.random()
        if model["bias"].any():
            inside.wait(60), inside.wait(60)
        return score + torch.rand(()).item()

    inside, task = threading.Barrier(2), fedserve.Task(small_model(), evaluate=evaluate)
    with federation(3, task=task, rule="median", seed=4) as sites, ThreadPoolExecutor() as pool:
        seed_globally(9)
        playing = pool.submit(sites.play, [1, 1, 1])
        inside.wait(60)
        hosts = draws()
        inside.wait(60)
        record, later = playing.result(), draws()
    seed_globally(9)
    assert (hosts, later) == (draws(), draws())
    seed_globally(4)
    assert record.validation_score == random.random() + torch.rand(()).item()


def task_with_loader_processes():
    def train(model, inputs, targets, config):
        for batch in DataLoader(TensorDataset(inputs, targets), len(inputs), num_workers=2):
            masked.train(model, *batch)

    return make_task(train=train)


def task_with_chosen_precision():
    if hasattr(torch.backends, "fp32_precision"):  # since torch 2.9
        torch.backends.fp32_precision = "ieee"
    return make_task()


def take_part(address, name):
    model = Masked()
    with fedserve.Client(address, name, patience_seconds=60) as client:
        for round_ in client.rounds(model):
            masked.train(model, *masked.examples(int(name[-1])))
            round_.submit(200)
    return masked.score_of({name: values.numpy() for name, values in model.state_dict().items()})


@pytest.mark.parametrize("task", ["task_with_loader_processes", "task_with_chosen_precision"])
def test_guard_runs_such_a_task_in_a_server_process(task, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    address, config = f"127.0.0.1:{free_port()}", tmp_path / "server.toml"
    config.write_text(
        f'[server]\nlisten = "{address}"\nhttp = false\n'
        f'[run]\ntask = "{__name__}:{task}"\nrounds = 5\nclients_per_round = 3\n'
    )
    with serving(config, "--exit-when-done") as server, ThreadPoolExecutor() as pool:
        scores = list(pool.map(take_part, [address] * 3, names(3)))
        assert server.wait(60) == 0
    log = config.with_suffix(".log").read_text()
    assert min(scores) > -0.5 and "rule guard" in log and "ERROR" not in log, log


def test_a_numpy_task_is_seeded_without_importing_torch():
    code = "import sys; from fedserve.seeding import seeded\nwith seeded(1): pass\n"
    check = "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code + check]).returncode == 0
