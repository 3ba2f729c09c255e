"""Worker processes that run functions on a state of their own."""

import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Self

from fedserve.errors import FedserveError

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class WorkerFailed(FedserveError):
    """A client process died, or the task's code raised in it."""


@dataclass(eq=False)
class Job:
    method: str
    arguments: tuple[Any, ...]
    worker: int | None
    """Where it must run; once it has started, where it runs."""
    future: Future[Any] = field(default_factory=Future)

    def result(self) -> Any:
        return self.future.result()


class Pool:
    """Each worker runs `python -m module` and serves one object's methods; see `serve`.

    Unlike multiprocessing's, these workers start from a daemon process (a Dask worker), never
    import the caller's main script, and can be addressed one by one.
    """

    def __init__(self, module: str, size: int) -> None:
        self.size = size
        self._module = module
        self._processes: list[subprocess.Popen[bytes]] = []
        self._feeders: list[threading.Thread] = []
        self._waiting: list[Job] = []
        self._changed = threading.Condition()
        self._closed = False

    def __enter__(self) -> Self:
        # Children inherit the blocked signal, which leaves Ctrl-C to this process alone.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            for worker in range(self.size):
                self._start(worker)
        except BaseException:
            self.close()
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for process in self._processes:
            with process:
                process.kill()  # a worker holds nothing worth saving
        for feeder in self._feeders:
            feeder.join()

    def submit(self, method: str, *arguments: Any, worker: int | None = None) -> Job:
        """Jobs start in order, on the given worker or else on the first that is free."""
        job = Job(method, arguments, worker)
        with self._changed:
            self._waiting.append(job)
            self._changed.notify_all()
        return job

    def _start(self, worker: int) -> None:
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", self._module, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=2,  # a task's prints must not end up in the command's JSON
                pass_fds=[theirs.fileno()],
                env=os.environ | _ONE_THREAD,
            )
        self._processes.append(process)
        feeder = threading.Thread(target=self._feed, args=(worker, ours), daemon=True)
        feeder.start()
        self._feeders.append(feeder)

    def _next_job(self, worker: int) -> Job | None:
        with self._changed:
            while not self._closed:
                for job in self._waiting:
                    if job.worker in (None, worker):
                        self._waiting.remove(job)
                        job.worker = worker
                        return job
                self._changed.wait()
        return None

    def _feed(self, worker: int, pipe: Connection) -> None:
        with pipe:
            while job := self._next_job(worker):
                try:
                    pipe.send((job.method, job.arguments))
                    job.arguments = ()
                    result, failure = pipe.recv()
                except (EOFError, OSError):
                    status = self._processes[worker].wait()
                    failure = WorkerFailed(
                        f"a client process ended with status {status}; "
                        "if memory ran out, use fewer workers"
                    )
                except Exception as error:
                    failure = error
                if failure is None:
                    job.future.set_result(result)
                else:
                    job.future.set_exception(failure)


def serve(make_host: Callable[[], object]) -> None:
    """The worker's side: answers calls until the parent closes the pipe or dies."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    pipe, host = Connection(int(sys.argv[1])), make_host()
    try:
        while True:
            method, arguments = pipe.recv()
            answer: tuple[Any, WorkerFailed | None]
            try:
                answer = (getattr(host, method)(*arguments), None)
            except Exception as error:
                answer = (None, _described(error))
            pipe.send(answer)
    except (EOFError, OSError):
        os._exit(0)


def _exit_with_parent() -> None:
    os.read(0, 1)  # the parent never writes, so this returns when it is gone
    os._exit(0)


def _described(error: Exception) -> WorkerFailed:
    frames = traceback.extract_tb(error.__traceback__)
    outside_libraries = [frame for frame in frames if "site-packages" not in frame.filename]
    place = (outside_libraries or frames)[-1]
    failure = WorkerFailed(
        f"a client raised {type(error).__name__} in {place.name}, line {place.lineno}: "
        + " ".join(str(error).split())
    )
    failure.add_note("".join(traceback.format_exception(error)))
    return failure
