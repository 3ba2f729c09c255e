"""A server and its client processes, which play one round whenever they are told to.

Clients wait where they would train. A timed round starts as they all go on to upload, and ends when
the last of them holds the next model.
"""

import copy
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from multiprocessing.connection import Connection as Pipe
from typing import Any, Self

import numpy as np
import xxhash

from bench.harness import WrongResult
from bench.jobs import RULE_REFERENCES
from bench.results import Measurement, Role, Setting
from bench.rounds.link import Relay, Traffic
from bench.rounds.processes import Helper, Remote, cpu_seconds, peak_bytes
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


def hold(pipe: Pipe, tensors: Collection[Floats32]) -> None:
    """In a client that has a new model: waits for the next round, and meanwhile answers checks."""
    pipe.send(None)
    while (expected := pipe.recv()) is not None:
        digests = [xxhash.xxh3_64_intdigest(tensor.data) for tensor in tensors]
        pipe.send((largest_error(tensors, expected), digests))


class Contender(ABC):
    name: str
    role: Role
    address: str
    """The server's, once it has started."""
    tolerance = 1e-4
    """For each value, in each round."""
    warm_up_rounds = 2
    fewest_rounds = 3
    """Timed, in each call of `take_turns`."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        if workload.link:  # its rounds are long, and vary little
            self.warm_up_rounds, self.fewest_rounds = 1, 2
        self.wall: list[float] = []
        self.cpu: list[float] = []
        self.traffic: list[list[Traffic]] = []
        """Of each timed round, if the sites have links."""
        self.played = 0
        self._relay: Relay | None = None
        self._stack = ExitStack()

    @abstractmethod
    def start_server(self, stack: ExitStack, workload: Workload) -> int:
        """Its process id, once it listens."""

    def clients(self) -> list[Job]:
        """One job for each client process, unless `start_clients` is overridden."""
        raise NotImplementedError

    def start_clients(self, stack: ExitStack) -> Sequence[Remote]:
        helpers = [stack.enter_context(closing(Helper(*job))) for job in self.clients()]
        self.client_pids = [helper.pid for helper in helpers]
        return helpers

    def address_for(self, site: int) -> str:
        return self._relay.addresses[site] if self._relay else self.address

    def processes(self, server: int) -> list[int]:
        """All that count as this server."""
        return [server]

    def between_rounds(self) -> None:
        """Untimed."""
        if self._relay:
            self._relay.take_traffic()

    def allowed_error(self, expected: Floats32) -> float:
        return self.tolerance * self.played

    def step(self) -> Any:
        """What a round adds to the model's block."""
        return RULE_REFERENCES[self.workload.rule](update_blocks(range(self.workload.n)))

    def phases(self) -> dict[str, float]:
        """Median seconds of the timed rounds' phases, if the server records them."""
        return {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.pid = self.start_server(stack, self.workload)
            if link := self.workload.link:
                relay = Relay(self.address, link, self.workload.n)
                self._relay = stack.enter_context(closing(relay))
            self._clients = self.start_clients(stack)
            self._answers()
            for _ in range(self.warm_up_rounds):
                self.between_rounds()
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
            self.between_rounds()
            pids = self.processes(self.pid)
            cpu, start = sum(map(cpu_seconds, pids)), time.perf_counter()
            self.play()
            self.wall.append(time.perf_counter() - start)
            self.cpu.append(sum(map(cpu_seconds, pids)) - cpu)
            if self._relay:
                self.traffic.append(self._relay.take_traffic())
            if time.perf_counter() >= end:
                return

    def check(self) -> None:
        """Every value of every client's model, against float64; and that all hold the same bits."""
        expected = (initial_block() + self.played * self.step()).astype(np.float32)
        errors, digests = zip(*self._ask(expected), strict=True)
        if not np.max(errors) <= self.allowed_error(expected):
            raise WrongResult(f"{self.name} gave a wrong model under {self.workload.rule}")
        if any(each != digests[0] for each in digests):
            raise WrongResult(f"{self.name} left its sites with different models")

    def wire_bytes(self) -> float:
        """Of a timed round, in both directions and for all sites."""
        return float(np.mean([sum(each.nbytes for each in ways) for ways in self.traffic]))

    def note_figures(self) -> None:
        """Those that can be read only while the server runs."""
        self.peak_bytes = sum(map(peak_bytes, self.processes(self.pid)))
        self._phases = self.phases()

    def measurement(self, case: str, idle_bytes: int) -> Measurement:
        return Measurement(
            Setting(case, self.workload.n, self.workload.d, available_cores()),
            self.name,
            self.role,
            self.wall,
            extra_bytes=self.peak_bytes - idle_bytes,
            cpu_seconds=self.cpu,
            phases=self._phases,
        )

    def idle_bytes(self) -> int:
        """Of the same server with next to no model, and no clients."""
        with ExitStack() as stack:
            return peak_bytes(copy.copy(self).start_server(stack, replace(self.workload, d=100)))


def take_turns(contenders: Sequence[Contender], seconds: float) -> None:
    """Times each for about `seconds`, in short turns so that a drifting machine hits all alike."""
    earlier = {each: len(each.wall) for each in contenders}
    pending = list(contenders)
    while pending:
        for contender in pending:
            contender.play_timed(seconds / 10)
        pending = [
            each
            for each in pending
            if len(times := each.wall[earlier[each] :]) < each.fewest_rounds or sum(times) < seconds
        ]
    for contender in contenders:
        contender.note_figures()
        contender.check()
