"""Which runs the suite makes, and the processes that make them."""

import json
import logging
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import lru_cache, partial
from pathlib import Path

import torch

from bench.field.catalogue import TASKS, build
from bench.field.faults import ATTACKS, FAULTS, IMAGE_ATTACKS
from bench.field.federation import Played, Run, play
from fedserve.config import Transfer
from fedserve.errors import ConfigError, unknown_choice
from fedserve.seeding import claim_process

FORMAT = 1
PARTS = ("clean", "faults", "no-data", "transfer")
# A small minority is the harder case only for faults of ordinary length.
FAULTY = (*((fault, 0.5) for fault in FAULTS), ("reversed", 0.25), ("wrong-labels", 0.25))
ATTACKING_SHARE = 0.3
TRANSFER_CASES = (
    ("default", "none", 0.0),
    ("default", "sign-flip", ATTACKING_SHARE),
    ("no-data", "alie", ATTACKING_SHARE),
)
TRANSFERS: tuple[Transfer, ...] = ("float32", "int8", "int4")

Results = dict[Run, Played]


def available_tasks(samples: Path | None) -> list[str]:
    return [name for name, entry in TASKS.items() if samples or not entry.needs_samples]


def plan(
    tasks: Sequence[str], seeds: Sequence[int], parts: Sequence[str], samples: Path | None
) -> list[Run]:
    for kind, given, known in (("task", tasks, TASKS), ("part", parts, PARTS)):
        for name in given:
            if name not in known:
                raise unknown_choice(kind, name, known)
    if lacking := sorted(set(tasks) - set(available_tasks(samples))):
        raise ConfigError(f"task {lacking[0]!r} needs its data: give --samples FOLDER")
    return sorted({run for t in tasks for s in seeds for p in parts for run in _runs(t, s, p)})


def _runs(task: str, seed: int, part: str) -> Iterator[Run]:
    run = partial(Run, task, seed)
    if part == "clean":
        yield from map(run, ("fedavg", "default", "no-search", "loss-alone", "validation-only"))
    elif part == "transfer":
        yield from (run(*case, transfer) for case in TRANSFER_CASES for transfer in TRANSFERS)
    elif part == "faults":
        for fault, share in FAULTY:
            yield run("oracle", "free-rider", share)  # they all stay away, so the fault is moot
            yield from (run(rule, fault, share) for rule in ("fedavg", "default"))
    else:
        yield from map(run, ("fedavg", "no-data", "median"))
        for attack in ATTACKS + (IMAGE_ATTACKS if task == "fashion" else ()):
            yield from (run(rule, attack, ATTACKING_SHARE) for rule in ("no-data", "median"))


def play_all(
    runs: Sequence[Run], samples: Path | None, workers: int, progress: Callable[[str], None]
) -> Results:
    results: Results = {}
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, spawning, start_worker) as pool:
        for run, played in zip(runs, pool.map(partial(_play, samples), runs), strict=True):
            results[run] = played
            progress(f"{len(results)} of {len(runs)}: {run.task}, {run.rule}, {run.fault}")
    return results


def start_worker() -> None:
    torch.set_num_threads(1)
    claim_process()
    logging.disable()


_build = lru_cache(maxsize=1)(build)


def _play(samples: Path | None, run: Run) -> Played:
    return play(run, _build(run.task, run.seed, samples))


def save(results: Results, path: Path) -> None:
    rows = [asdict(run) | asdict(played) for run, played in results.items()]
    path.write_text(json.dumps({"format": FORMAT, "suite": "field", "runs": rows}, indent=1))
