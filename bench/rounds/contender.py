"""A server and its client processes, which play one round whenever they are told to.

Clients wait where they would train. A timed round starts as they all go on to upload, and ends when
the last of them holds the next model.
"""

import copy
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from multiprocessing.connection import Connection as Pipe
from typing import Any, Self

import numpy as np

from bench.harness import WrongResult
from bench.jobs import RULE_REFERENCES
from bench.results import Measurement, Role, Setting
from bench.rounds.processes import Helper, cpu_seconds, peak_bytes
from bench.rounds.workload import (
    Floats32,
    Workload,
    initial_block,
    largest_error,
    update_blocks,
)
from fedserve.kernels.cpu import available_cores

Job = tuple[Any, ...]
"""A function for a `Helper`, and its arguments."""


def hold(pipe: Pipe, tensors: Iterable[Floats32]) -> None:
    """In a client that has a new model: waits for the next round, and meanwhile answers checks."""
    pipe.send(None)
    while (expected := pipe.recv()) is not None:
        pipe.send(largest_error(tensors, expected))


class Contender(ABC):
    name: str
    role: Role
    tolerance = 1e-4
    """For each value, in each round."""
    warm_up_rounds = 2
    fewest_rounds = 3

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.wall: list[float] = []
        self.cpu: list[float] = []
        self.played = 0
        self._stack = ExitStack()

    @abstractmethod
    def start_server(self, stack: ExitStack, workload: Workload) -> int:
        """Its process id, once it listens."""

    @abstractmethod
    def clients(self) -> list[Job]:
        """One job for each client process."""

    def step(self) -> Any:
        """What a round adds to the model's block."""
        return RULE_REFERENCES[self.workload.rule](update_blocks(range(self.workload.n)))

    def phases(self) -> dict[str, float]:
        """Median seconds of the timed rounds' phases, if the server records them."""
        return {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.pid = self.start_server(stack, self.workload)
            self._clients = [stack.enter_context(closing(Helper(*job))) for job in self.clients()]
            self._answers()
            for _ in range(self.warm_up_rounds):
                self.play()
            self.check()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _answers(self) -> list[Any]:
        return [client.receive() for client in self._clients]

    def _ask(self, message: object) -> list[Any]:
        for client in self._clients:
            client.send(message)
        return self._answers()

    def play(self) -> None:
        self._ask(None)
        self.played += 1

    def play_timed(self, seconds: float) -> None:
        """Rounds for about this long, and at least one."""
        end = time.perf_counter() + seconds
        while True:
            cpu, start = cpu_seconds(self.pid), time.perf_counter()
            self.play()
            self.wall.append(time.perf_counter() - start)
            self.cpu.append(cpu_seconds(self.pid) - cpu)
            if time.perf_counter() >= end:
                return

    def check(self) -> None:
        """Every value of every client's model, against float64."""
        expected = (initial_block() + self.played * self.step()).astype(np.float32)
        if not np.max(self._ask(expected)) <= self.tolerance * self.played:
            raise WrongResult(f"{self.name} gave a wrong model under {self.workload.rule}")

    def measurement(self, case: str, idle_bytes: int) -> Measurement:
        return Measurement(
            Setting(case, self.workload.n, self.workload.d, available_cores()),
            self.name,
            self.role,
            self.wall,
            extra_bytes=peak_bytes(self.pid) - idle_bytes,
            cpu_seconds=self.cpu,
            phases=self.phases(),
        )

    def idle_bytes(self) -> int:
        """Of the same server with next to no model, and no clients."""
        with ExitStack() as stack:
            return peak_bytes(copy.copy(self).start_server(stack, replace(self.workload, d=100)))


def take_turns(contenders: Sequence[Contender], seconds: float) -> None:
    """Times each for about `seconds`, in short turns so that a drifting machine hits all alike."""
    pending = list(contenders)
    while pending:
        for contender in pending:
            contender.play_timed(seconds / 10)
        pending = [
            each
            for each in pending
            if len(each.wall) < each.fewest_rounds or sum(each.wall) < seconds
        ]
    for contender in contenders:
        contender.check()
