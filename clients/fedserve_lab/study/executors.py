"""Where runs happen: on this machine, or on a Dask cluster. Results come back as values."""

import logging
from collections.abc import Iterator, Sequence
from multiprocessing.pool import ThreadPool
from typing import Protocol

from fedserve.errors import ConfigError, ConnectionFailed
from fedserve_lab.study.attempt import Attempt, attempt
from fedserve_lab.study.plan import Run

_CONNECT_SECONDS = 10


class Executor(Protocol):
    slots: int
    """How many runs can go on at once, as far as is known by now."""

    def attempts(self, runs: Sequence[Run]) -> Iterator[tuple[Run, Attempt]]:
        """Starts the runs in order, and yields each as it ends."""


class LocalExecutor:
    def __init__(self, cores: int) -> None:
        self.slots = cores

    def attempts(self, runs: Sequence[Run]) -> Iterator[tuple[Run, Attempt]]:
        workers = min(10, max(1, self.slots // len(runs)))  # few runs share out the spare cores
        # Unlike concurrent.futures' threads, these do not hold up the exit after Ctrl-C.
        with ThreadPool(min(self.slots, len(runs))) as threads:
            yield from threads.imap_unordered(lambda r: (r, attempt(r.settings, workers)), runs)


class DaskExecutor:
    """One run for each worker thread. The scheduler gives a lost worker's runs to another."""

    def __init__(self, address: str) -> None:
        self._address = address
        self.slots = 1

    def attempts(self, runs: Sequence[Run]) -> Iterator[tuple[Run, Attempt]]:
        try:
            import distributed
        except ImportError:
            raise ConfigError("--scheduler needs Dask: install fedserve's `dask` extra") from None
        # It logs a traceback for each fault that is reported in one line below.
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        try:
            client = distributed.Client(self._address, timeout=_CONNECT_SECONDS)
        except (OSError, ValueError, TypeError) as error:
            raise ConnectionFailed(f"no Dask scheduler at {self._address}: {error}") from error
        with client:
            waiting = {
                client.submit(attempt, run.settings, pure=False, priority=-position): run
                for position, run in enumerate(runs)
            }
            for future in distributed.as_completed(waiting, raise_errors=False):
                try:
                    finished = future.result()
                except distributed.CancelledError as error:
                    raise ConnectionFailed(
                        f"lost the Dask scheduler at {self._address}; "
                        "the same command goes on from here"
                    ) from error
                except Exception as error:  # the run outlived several workers, or one is broken
                    finished = Attempt(f"{type(error).__name__}: {error}", 0)
                yield waiting.pop(future), finished
                future.release()
                self.slots = max(1, sum(client.nthreads().values()))
