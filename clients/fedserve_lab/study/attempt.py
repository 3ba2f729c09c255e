"""Runs one simulation in a process of its own, so that not even a crash reaches other runs."""

import logging
import math
import tempfile
import time
import traceback
from typing import NamedTuple

from fedserve.errors import FedserveError
from fedserve_lab.pool import Pool, WorkerFailed, serve
from fedserve_lab.result import SimulationResult
from fedserve_lab.settings import Settings


class Attempt(NamedTuple):
    outcome: SimulationResult | str
    """The result, or why there is none: one line, then any traceback."""
    seconds: float


def attempt(settings: Settings, workers: int = 1) -> Attempt:
    started = time.perf_counter()
    with (
        tempfile.TemporaryDirectory(prefix="fedserve-run-", ignore_cleanup_errors=True) as scratch,
        Pool(__name__, 1) as pool,
    ):
        try:
            outcome = pool.submit("run", settings, workers, scratch).result()
        except WorkerFailed as error:
            outcome = str(error)
    return Attempt(outcome, time.perf_counter() - started)


class _Host:
    def run(self, settings: Settings, workers: int, scratch: str) -> SimulationResult | str:
        from fedserve_lab.simulation import simulate

        logging.getLogger("fedserve").setLevel(logging.ERROR)  # refusals are in the result
        tempfile.tempdir = scratch  # the parent removes it, however this process ends
        try:
            result = simulate(settings, workers=workers)
        except Exception as error:
            kind = "" if isinstance(error, FedserveError) else f"{type(error).__name__}: "
            return f"{kind}{' '.join(str(error).split())}\n\n{traceback.format_exc()}"
        for number, round_ in enumerate(result.rounds, start=1):
            if round_.accuracy is None or not math.isfinite(round_.accuracy):
                return f"the task's metric is {round_.accuracy} in round {number}"
        return result


if __name__ == "__main__":
    serve(_Host)
