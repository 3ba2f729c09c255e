"""The one thread on which a run does everything that blocks, the task's code included."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from queue import SimpleQueue
from typing import Any, TypeVar

from fedserve.errors import TaskError

T = TypeVar("T")

current_run: ContextVar[str | None] = ContextVar("current_run", default=None)
"""Set in a run's worker thread, where rules and tasks log without knowing the run."""


class Worker:
    """Not a ThreadPoolExecutor: on Python 3.11, a process forked from one of those exits with 1."""

    def __init__(self, run: str) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        threading.Thread(target=self._work, args=(run,), name="fedserve-run", daemon=True).start()

    async def do(self, work: Callable[[], T]) -> T:
        done: Future[T] = Future()
        self._jobs.put((work, done))
        return await asyncio.wrap_future(done)

    def close(self) -> None:
        self._jobs.put(None)

    def _work(self, run: str) -> None:
        current_run.set(run)
        while job := self._jobs.get():
            _carry_out(*job)
            del job  # its result may be a whole model


def _carry_out(work: Callable[[], T], done: Future[T]) -> None:
    if done.set_running_or_notify_cancel():
        try:
            done.set_result(work())
        except (SystemExit, StopIteration) as error:  # either would stop the event loop's task
            done.set_exception(TaskError(f"the task's or the rule's code raised {error!r}"))
        except BaseException as error:
            done.set_exception(error)
