"""Runs the real server against a pool of client processes."""

import os
import pickle
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import cloudpickle

from fedserve.errors import ConfigError
from fedserve.server.embedded import Server
from fedserve_lab.conductor import Conductor
from fedserve_lab.evaluation import Evaluation, plain_test, share_of_tests
from fedserve_lab.pool import Pool
from fedserve_lab.provenance import this_fedserve
from fedserve_lab.result import RoundResult, SimulationResult, tail_length
from fedserve_lab.scenario import CONTROLS, Scenario, check, load_simulation_task
from fedserve_lab.settings import Settings

OnModel = Callable[[int, dict[str, Any]], None]
Progress = Callable[[RoundResult, int], None]
"""Called with each round, in order, once it is evaluated; and with the number of rounds."""

MAX_WORKERS = 256


def simulate(
    settings: Settings,
    out: Path | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
    on_model: OnModel | None = None,
) -> SimulationResult:
    """Timings apart, the result depends on `settings` alone. Also saved as `out`/result.json.

    `on_model` gets each round's number and the weights after it.
    """
    started = time.perf_counter()
    check(settings)
    this_fedserve()  # now, in case the source changes during the run
    if out is not None:
        _prepare(out)
    # The workers start first, and import torch while this process loads the data.
    with Pool("fedserve_lab.worker", _worker_count(workers, settings)) as pool, _one_thread():
        scenario = Scenario(settings, load_simulation_task(settings))
        # They also end first, or they would complain of a vanished server.
        with _server(scenario) as server, closing(pool):
            _start_workers(pool, scenario, server.address)
            seconds = {"setup": time.perf_counter() - started, "evaluation": 0.0}
            conductor, rounds = Conductor(scenario, pool), []
            for result, evaluation in _rounds(scenario, server, conductor, pool, on_model):
                if evaluation:
                    seconds["evaluation"] += evaluation.write_to(result)
                rounds.append(result)
                if progress:
                    progress(result, scenario.rounds)
    seconds |= {"training": conductor.training_seconds, "total": time.perf_counter() - started}
    summary = _summary(scenario, rounds, seconds)
    if out is not None:
        summary.save(out)
    return summary


def _prepare(out: Path) -> None:
    """Finds out now, not after the run, that the result cannot be saved."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise ConfigError(f"cannot write to the folder {out}: {error.strerror}") from error


def _worker_count(asked: int | None, settings: Settings) -> int:
    if asked is None:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        return min(cores, settings.clients_per_round or 10)
    if not 1 <= asked <= MAX_WORKERS:
        raise ConfigError(f"workers must be from 1 to {MAX_WORKERS}, not {asked}")
    return asked


@contextmanager
def _one_thread() -> Iterator[None]:
    """The server's validation rounds differently with each thread count."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _server(scenario: Scenario) -> Server:
    settings = scenario.settings
    alone = settings.rule == "validation-only"
    run = {
        "rule": "fedavg" if settings.rule in CONTROLS else settings.rule,
        "rule_params": settings.rule_params | {"f": settings.f},
        "strict": settings.strict,
        "weighting": settings.weighting,
        "transfer": settings.transfer,
        "clients_per_round": 1 if alone else settings.clients_per_round,
        "min_clients": 1 if alone else settings.min_clients,
        "max_staleness": settings.max_delay if settings.stragglers else 0,
        "config": scenario.training,
        "scaffold": settings.scaffold,
        "seed": settings.seed,
        "report_score": False,
        "device": "cpu",
        "keep_checkpoints": 2,
        "keep_milestones": False,
    }
    if settings.privacy and not alone:
        run |= {"privacy": settings.privacy, "rounds": scenario.rounds}
    roster = scenario.sizes if settings.enrol_sizes else dict.fromkeys(scenario.sizes)
    return Server(
        run, task=scenario.task, roster=roster, stepped=True, noise_seed=settings.seed, threads=1
    )


def _start_workers(pool: Pool, scenario: Scenario, address: str) -> None:
    try:
        recipe = cloudpickle.dumps((scenario.task.model, scenario.task.train))
    except (TypeError, pickle.PicklingError) as error:
        raise ConfigError(f"the task cannot be sent to the client processes: {error}") from error
    jobs = []
    for index in range(pool.size):
        tests = share_of_tests(plain_test(scenario), index, pool.size)
        jobs.append(pool.submit("start", address, sys.path, recipe, tests, worker=index))
    for job in jobs:
        job.result()


def _rounds(
    scenario: Scenario, server: Server, conductor: Conductor, pool: Pool, on_model: OnModel | None
) -> Iterator[tuple[RoundResult, Evaluation | None]]:
    """Each round with its evaluation, for which the next round does not wait."""
    last, every = scenario.rounds, scenario.settings.evaluate_every
    unreported: deque[tuple[RoundResult, Evaluation | None]] = deque()
    for _ in range(last):
        if server.is_over:
            raise ConfigError(
                "too few clients have privacy budget left for all the rounds; "
                "lower rounds or clients_per_round, or raise rounds_per_site"
            )
        opened = server.open_round()
        if scenario.adapts:
            scenario.show_model(opened.number, server.weights())
        attackers = conductor.play(opened.number, opened.selected)
        result = RoundResult(record=server.close_round(), attackers=attackers)
        if on_model:
            on_model(opened.number, server.weights())
        wanted = opened.number > last - tail_length(last) or (every and opened.number % every == 0)
        evaluation = Evaluation(scenario, pool, server.weights()) if wanted else None
        unreported.append((result, evaluation))
        while unreported and ((oldest := unreported[0][1]) is None or oldest.done()):
            yield unreported.popleft()
    yield from unreported


def _summary(
    scenario: Scenario, rounds: list[RoundResult], seconds: dict[str, float]
) -> SimulationResult:
    tail = rounds[-tail_length(len(rounds)) :]
    scores = [result.accuracy for result in tail if result.accuracy is not None]
    backdoor = [result.backdoor_accuracy for result in tail if result.backdoor_accuracy is not None]
    return SimulationResult(
        made_by=this_fedserve(),
        settings=scenario.settings,
        final_accuracy=median(scores),
        backdoor_accuracy=median(backdoor) if backdoor else None,
        epsilon=rounds[-1].record.epsilon,
        noise="seeded" if rounds[-1].record.epsilon is not None else None,
        classes=scenario.data.classes,
        client_sizes=scenario.sizes,
        affected=sorted(scenario.affected),
        seconds=seconds,
        rounds=rounds,
    )
