"""Starts helper processes, and reads any process's CPU time and memory."""

import ctypes
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection as Pipe
from pathlib import Path
from typing import Any

from bench.machine import proc_field
from fedserve.errors import FedserveError

CHECKOUT = Path(__file__).parents[2]
PATIENCE_SECONDS = 600

_FORKS = multiprocessing.get_context("forkserver")


class Remote:
    """Another process, at the far end of a pipe."""

    def __init__(self, name: str, pipe: Pipe) -> None:
        self._name, self._pipe = name, pipe

    def send(self, message: object) -> None:
        self._pipe.send(message)

    def receive(self) -> Any:
        with suppress(EOFError, ConnectionError):
            if self._pipe.poll(PATIENCE_SECONDS):
                return self._pipe.recv()
        raise FedserveError(f"the benchmark's process {self._name} died or hangs")


class Helper(Remote):
    """A process that runs `job(pipe, *arguments)`, and the other end of that pipe."""

    def __init__(self, job: Callable[..., None], *arguments: Any) -> None:
        # Dozens of clients start in a moment from one process that has done their imports.
        _FORKS.set_forkserver_preload(
            [name for name in sys.modules if name.startswith(("bench.rounds.", "bench.scale."))]
        )
        ours, theirs = _FORKS.Pipe()
        super().__init__(f"{job.__module__}.{job.__name__}", ours)
        self._process = _FORKS.Process(target=job, args=(theirs, *arguments), daemon=True)
        self._process.start()
        theirs.close()
        self.pid = self._process.pid or 0

    def failure(self) -> str | None:
        return None if self._process.is_alive() else f"{self._name} died"

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def family(pid: int) -> list[int]:
    """The process and its descendants."""
    children: list[str] = []
    for thread in Path(f"/proc/{pid}/task").glob("*"):
        with suppress(OSError):  # the thread has ended
            children += (thread / "children").read_text().split()
    return [pid, *(each for child in children for each in family(int(child)))]


def kill_family(process: subprocess.Popen[bytes]) -> None:
    for pid in family(process.pid) if process.poll() is None else ():
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def python_for(ranks: int, *options: str) -> list[str]:
    """The start of a command that runs Python once, or under torchrun on loopback."""
    torchrun = "-m", "torch.distributed.run", "--rdzv-backend=loopback", f"--nproc-per-node={ranks}"
    return [sys.executable, *torchrun, *options] if ranks > 1 else [sys.executable]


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
