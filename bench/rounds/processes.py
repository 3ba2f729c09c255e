"""Starts helper processes, and reads any process's CPU time and memory."""

import ctypes
import multiprocessing
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from bench.machine import proc_field
from fedserve.errors import FedserveError

PATIENCE_SECONDS = 600

_FORKS = multiprocessing.get_context("forkserver")


class Helper:
    """A process that runs `job(pipe, *arguments)`, and the other end of that pipe."""

    def __init__(self, job: Callable[..., None], *arguments: Any) -> None:
        # Dozens of clients start in a moment from one process that has done their imports.
        _FORKS.set_forkserver_preload(
            [name for name in sys.modules if name.startswith(("bench.rounds.", "bench.scale."))]
        )
        self._name = f"{job.__module__}.{job.__name__}"
        self._pipe, theirs = _FORKS.Pipe()
        self._process = _FORKS.Process(target=job, args=(theirs, *arguments), daemon=True)
        self._process.start()
        theirs.close()
        self.pid = self._process.pid or 0

    def send(self, message: object) -> None:
        self._pipe.send(message)

    def receive(self) -> Any:
        with suppress(EOFError, ConnectionError):
            if self._pipe.poll(PATIENCE_SECONDS):
                return self._pipe.recv()
        raise FedserveError(f"the benchmark's process {self._name} died or hangs")

    def failure(self) -> str | None:
        return None if self._process.is_alive() else f"{self._name} died"

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def free_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def wait_until_listening(address: str, failure: Callable[[], str | None]) -> None:
    host, port = address.split(":")
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline and not failure():
        with suppress(ConnectionError), socket.create_connection((host, int(port))):
            return
        time.sleep(0.02)
    raise FedserveError(f"the server did not start: {failure() or 'it hangs'}")


def cpu_seconds(pid: int) -> float:
    """User and system time of all threads, living or ended, to the nanosecond."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise FedserveError("the server died during the benchmark")
    return time.clock_gettime(clock.value)


def peak_bytes(pid: int) -> int:
    return 1024 * int((proc_field(f"{pid}/status", "VmHWM") or "0").split()[0])
