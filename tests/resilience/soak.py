"""Many rounds with clients that come, go and cut their uploads; the server must not grow."""

import random
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import grpc
import numpy as np
import psutil

import fedserve
from fedserve.client.connection import Connection
from fedserve.client.round import Round
from fedserve.errors import FedserveError
from fedserve.store.reader import RunReader
from fedserve.wire.chunks import frame
from tests.resilience.findings import Findings, Stuck, tally
from tests.resilience.rig import PATIENCE_SECONDS, STATEFUL_RUN, Deployment, make_model, wait_for

ALLOWED_GROWTH = 0.05
_STAGES = 10  # the first is the warm-up
_PER_ROUND = 4
_SITES = 6
_CUT_CHANCE = 0.15
_VANISH_CHANCE = 0.03  # each may cost a deadline
_SETTLE_SECONDS = 90  # gRPC retires its idle threads slowly


@dataclass(frozen=True)
class Usage:
    resident: int
    descriptors: int
    threads: int

    @classmethod
    def of(cls, process: psutil.Process) -> "Usage":
        return cls(process.memory_info().rss, process.num_fds(), process.num_threads())

    def __str__(self) -> str:
        return (
            f"{self.resident / 1e6:.1f} MB, {self.descriptors} descriptors, {self.threads} threads"
        )


class Churn:
    """Keeps a few sites at work. Each lives for some rounds, under a new id and connection."""

    def __init__(self, deployment: Deployment, values: int, seed: int) -> None:
        self._deployment, self._values = deployment, values
        self._chances = [random.Random(f"{seed}/{index}") for index in range(_SITES)]
        self.events: list[str] = []
        self._connections: dict[int, Connection] = {}
        self._lock = threading.Lock()
        self._stopping = False

    def run_until(self, version: int) -> None:
        """Returns with no client connected."""
        self._stopping = False
        with ThreadPoolExecutor(_SITES) as pool, RunReader(self._deployment.run_folder) as stored:
            workers = [pool.submit(self._work, index) for index in range(_SITES)]
            try:
                reached, since = 0, time.monotonic()
                while reached < version and not wait(workers, 0.1, FIRST_EXCEPTION).done:
                    if (now := stored.checkpoint().version) > reached:
                        reached, since = now, time.monotonic()
                    elif time.monotonic() - since > PATIENCE_SECONDS:
                        raise Stuck(f"no round was committed after the first {reached}")
            finally:
                with self._lock:
                    self._stopping = True
                    for connection in self._connections.values():
                        connection.close()
            for worker in workers:
                worker.result()

    def _work(self, index: int) -> None:
        while True:
            with self._lock:
                if self._stopping:
                    return
                connection = self._connections[index] = Connection(self._deployment.address)
            try:
                with closing(connection):
                    self._live(connection, self._chances[index])
            except (ValueError, grpc.RpcError, FedserveError) as error:
                if not self._stopping:  # else its connection was closed under it
                    raise Stuck(f"a site failed: {error}") from error

    def _live(self, connection: Connection, chance: random.Random) -> None:
        name, model = f"site-{chance.getrandbits(48):012x}", make_model(self._values)
        client = fedserve.Client(connection, name, patience_seconds=PATIENCE_SECONDS)
        noise = np.random.default_rng(chance.getrandbits(32))
        self.events.append("sites")
        for _, round_ in zip(range(chance.randint(1, 12)), client.rounds(model), strict=False):
            model["weight"] += noise.random(self._values, np.float32) - 0.5
            if chance.random() < _CUT_CHANCE:
                self._cut_upload(connection, round_, chance)
            round_.submit(num_examples=10)
        if chance.random() < _VANISH_CHANCE:
            self.events.append("vanished")
        else:
            client.close()

    def _cut_upload(self, connection: Connection, round_: Round, chance: random.Random) -> None:
        header, (floats, _) = round_.encode(10)
        how = chance.choice(["uploads ended early", "uploads cancelled", "uploads disconnected"])
        self.events.append(how)
        with closing(Connection(self._deployment.address)) as doomed:

            def chunks() -> Iterator[bytes]:
                yield from frame([floats[: chance.randrange(1, len(floats))]], len(floats) // 4)
                if how == "uploads cancelled":
                    yield None  # type: ignore[misc]  # gRPC cancels a call that it cannot continue
                elif how == "uploads disconnected":
                    doomed.close()

            with suppress(grpc.RpcError):
                (doomed if how == "uploads disconnected" else connection).upload(header, chunks())


def prove(folder: Path, rounds: int, values: int, seed: int) -> Findings:
    findings = Findings()
    deployment = Deployment(folder, values)
    deployment.configure(
        **STATEFUL_RUN,
        clients_per_round=_PER_ROUND,
        min_clients=2,
        deadline_seconds=1,
        start_wait_seconds=0.2,
    )
    churn = Churn(deployment, values, seed)
    with deployment.serving() as server:
        process = psutil.Process(server.pid)
        cold, stages = Usage.of(process), []
        for stage in range(1, _STAGES + 1):
            churn.run_until(rounds * stage // _STAGES)
            _await_no_connection(process)
            stages.append(Usage.of(process))
        warm = stages[0]

        def settled() -> bool:
            now = Usage.of(process)
            return now.descriptors <= warm.descriptors and now.threads <= warm.threads

        with suppress(Stuck):
            wait_for(settled, "the server to settle", _SETTLE_SECONDS)
        end = Usage.of(process)
    growth = max(usage.resident for usage in [*stages, end]) / warm.resident - 1
    findings.require(growth <= ALLOWED_GROWTH, f"memory grew by {growth:.1%} after the warm-up")
    findings.require(end.descriptors <= warm.descriptors, "descriptors stay above their baseline")
    findings.require(end.threads <= warm.threads, "threads stay above their baseline")
    deployment.check_log(findings)
    with RunReader(deployment.run_folder) as stored:
        statuses: Counter[str] = Counter(record.status for record in stored.history())
    findings.figures = {
        "rounds": tally(statuses),
        "churn": tally(Counter(churn.events)),
        "before any client": cold,
        "after the warm-up": warm,
        "at the end": end,
        "MB at each tenth": " ".join(f"{usage.resident / 1e6:.1f}" for usage in stages),
        "largest growth": f"{growth:.1%}",
    }
    return findings


def _await_no_connection(process: psutil.Process) -> None:
    def only_listening() -> bool:
        return all(link.status == psutil.CONN_LISTEN for link in process.net_connections("tcp"))

    wait_for(only_listening, "the server to close its connections")
