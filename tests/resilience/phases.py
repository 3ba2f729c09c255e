"""`fedserve serve` in a child process that says which phase it is in.

The child is forked from a process that has done the imports. Starts are then cheap, and no kill is
spent on a Python that has not yet touched the state directory.
"""

import multiprocessing
import os
import sys
import time
from collections import deque
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from fedserve.cli import main
from fedserve.rounds.machine import RoundMachine
from fedserve.store.writer import RunWriter
from tests.resilience.findings import Stuck
from tests.resilience.rig import PATIENCE_SECONDS, Deployment

# Class, method, the phase inside it, and the phase that follows it.
_BOUNDARIES = [
    (RunWriter, "recover", "recovery", "rejoining"),
    (RunWriter, "save_progress", "opening", "collection"),
    (RoundMachine, "accept", None, "collection"),
    (RoundMachine, "close", None, "aggregation"),
    (RunWriter, "stage", "writing files", None),
    (RunWriter, "commit", "commit", "between rounds"),
]
PHASES = ["start-up", *dict.fromkeys(phase for row in _BOUNDARIES for phase in row[2:] if phase)]

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, "fedserve.server.process", "fedserve.kernels.cpu"])


def _serve(config: Path, log: Path, pipe: Connection) -> None:
    def say(phase: str | None, committed: int | None = None) -> None:
        if phase:
            pipe.send((phase, time.monotonic(), committed))

    def watch(owner: type, name: str, inside: str | None, after: str | None) -> None:
        method = getattr(owner, name)

        def watched(*arguments: Any, **options: Any) -> Any:
            say(inside)
            result = method(*arguments, **options)
            say(after, arguments[1].record.number if name == "commit" else None)
            return result

        setattr(owner, name, watched)

    for boundary in _BOUNDARIES:
        watch(*boundary)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 2)
    sys.argv = ["fedserve", "serve", str(config)]
    say("start-up")
    main()


class WatchedServer:
    """One deployment's server, started and killed again and again."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self.committed: list[int] = []
        self._durations = {phase: deque([0.002], maxlen=9) for phase in PHASES}

    def start(self) -> None:
        self._pipe, far_end = _context.Pipe(duplex=False)
        arguments = (self._deployment.config, self._deployment.log, far_end)
        self._process = _context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        far_end.close()
        self._phase, self._since = "", 0.0

    def _hear(self) -> None:
        phase, now, committed = self._pipe.recv()
        if self._phase:
            self._durations[self._phase].append(now - self._since)
        self._phase, self._since = phase, now
        if committed:
            self.committed.append(committed)

    def await_phase(self, phase: str) -> None:
        while self._pipe.poll(PATIENCE_SECONDS):
            try:
                self._hear()
            except EOFError:
                raise Stuck(f"the server died: {self._deployment.log.read_text()[-500:]}") from None
            if self._phase == phase:
                return
        raise Stuck(f"the server hangs in {self._phase}")

    def usual_seconds(self, phase: str) -> float:
        recent = sorted(self._durations[phase])
        return recent[len(recent) // 2]

    def kill(self) -> str:
        """SIGKILL. Returns the phase that it struck."""
        self._process.kill()
        self._process.join()
        with self._pipe:
            while True:
                try:
                    self._hear()
                except EOFError:
                    return self._phase
