"""A simulation beside the same training and evaluation in bare PyTorch, on the same cores.

The bare side has the same model, recipe and shards, and splits the work evenly between processes
that never wait for each other: no server, no transfers, no rounds.

Usage: python -m bench.simulation [--cores N] [--rounds N] [--local-epochs N] [--task NAME]
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import typer

from fedserve_lab.evaluation import BATCH
from fedserve_lab.result import SimulationResult
from fedserve_lab.settings import Settings


class Timing(NamedTuple):
    rounds: float
    whole: float
    """With start-up: imports, loading the data, starting processes."""


def simulated(arguments: list[str]) -> tuple[Timing, SimulationResult]:
    with TemporaryDirectory() as out:
        command = [sys.executable, "-m", "fedserve", "simulate", *arguments, "--out", out]
        started = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        whole = time.perf_counter() - started
        result = SimulationResult.load(Path(out))
    return Timing(result.seconds["total"] - result.seconds["setup"], whole), result


def bare(result: SimulationResult, cores: int) -> Timing:
    clients = [client.client_id for row in result.rounds for client in row.record.clients]
    started = time.perf_counter()
    with ProcessPoolExecutor(cores, get_context("spawn")) as pool:
        shares = [
            pool.submit(_bare_share, result.settings, clients[index::cores], index, cores)
            for index in range(cores)
        ]
        rounds = max(share.result() for share in shares)
    return Timing(rounds, time.perf_counter() - started)


def _bare_share(settings: Settings, clients: list[str], index: int, cores: int) -> float:
    import torch

    from fedserve_lab.population import deal
    from fedserve_lab.scenario import load_simulation_task

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    task = load_simulation_task(settings)
    assert task.train and settings.rounds
    data = task.data()
    rows = deal(settings, task, data)
    shards = [data.train.take(rows[client]) for client in clients]
    test = torch.as_tensor(data.test.inputs[index::cores])
    config = {**task.config, "local_epochs": settings.local_epochs}

    started = time.perf_counter()
    for inputs, targets in shards:
        task.train(task.model, inputs, targets, config)
    task.model.eval()
    with torch.no_grad():
        for _ in range(settings.rounds):
            torch.cat([task.model(batch) for batch in test.split(BATCH)]).argmax(dim=1)
    return time.perf_counter() - started


def main(
    cores: int = typer.Option(1, min=1),
    rounds: int = typer.Option(5, min=1),
    local_epochs: int = typer.Option(5, min=1),
    repeats: int = typer.Option(3, min=1),
    task: str = "fashion-mnist",
) -> None:
    if sys.platform == "linux":  # so that the server gets no core of its own
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    arguments = [f"--task={task}", "--rule=fedavg", f"--workers={cores}"]
    arguments += [f"--rounds={rounds}", f"--local-epochs={local_epochs}"]
    ratios = []
    for _ in range(repeats):
        ours, result = simulated(arguments)
        floor = bare(result, cores)
        ratios.append(Timing(ours.rounds / floor.rounds, ours.whole / floor.whole))
        print(
            f"rounds {ours.rounds:.2f} s, bare {floor.rounds:.2f} s; "
            f"with start-up {ours.whole:.2f} s, bare {floor.whole:.2f} s"
        )
    in_rounds, whole = (median(column) for column in zip(*ratios, strict=True))
    print(f"simulation / bare PyTorch: {in_rounds:.2f}× in rounds, {whole:.2f}× with start-up")


if __name__ == "__main__":
    typer.run(main)
