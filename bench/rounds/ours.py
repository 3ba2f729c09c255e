"""fedserve as users run it: `fedserve serve` with durable commits, and `fedserve.Client`."""

import statistics
from collections.abc import Mapping
from contextlib import ExitStack
from multiprocessing.connection import Connection as Pipe
from pathlib import Path
from typing import Any

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from bench.results import Role
from bench.rounds.contender import Contender, Job, hold
from bench.rounds.processes import cpu_seconds
from bench.rounds.server import ServerProcess
from bench.rounds.workload import (
    Floats32,
    Workload,
    add_block,
    as_model,
    update_block,
    update_blocks,
)
from fedserve.access.certificates import certify
from fedserve.access.enrolment import enrol
from fedserve.client.client import Client

PHASES = ("download", "ingest", "rule", "validation", "commit")
DASHBOARD_SECONDS = 2.0
_LEVELS = {"bfloat16": 256, "int8": 127, "int4": 7}
NARROW_TRANSFERS = tuple(_LEVELS)


def site_name(site: int) -> str:
    return f"site-{site:05}"


def take_part(pipe: Pipe, options: Mapping[str, Any], site: int, workload: Workload) -> None:
    model, block = as_model(np.zeros(workload.d, np.float32), workload.tensors), update_block(site)
    with Client(**options) as client:
        for round_ in client.rounds(model):
            hold(pipe, model.values())
            add_block(model.values(), block)
            round_.submit(num_examples=1)


class Fedserve(Contender):
    """With a `variant`, it is the server under other `[server]` and `[run]` keys."""

    ranks = 1

    def __init__(
        self,
        workload: Workload,
        folder: Path,
        variant: str = "",
        server: Mapping[str, Any] | None = None,
        run: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(workload)
        self.name = f"fedserve, {variant}" if variant else "fedserve"
        self.role: Role = "variant" if variant else "fedserve"
        self._folder, self._keys = folder, (server or {}, run or {})

    def start_server(self, stack: ExitStack, workload: Workload) -> int:
        self.server = ServerProcess(stack, self._folder, workload, *self._keys)
        self.address = self.server.address
        self.prepare()
        return self.server.start(self.ranks)

    def prepare(self) -> None:
        """What an operator does before the first start."""

    def client_options(self, site: int) -> dict[str, Any]:
        return {"address": self.address_for(site), "client_id": site_name(site)}

    def clients(self) -> list[Job]:
        sites = range(self.workload.n)
        return [(take_part, self.client_options(site), site, self.workload) for site in sites]

    def per_round(self, counter: str, label: str) -> float:
        """From the server's metrics."""
        (total,) = (
            sample.value
            for family in text_string_to_metric_families(self.server.get("/metrics"))
            for sample in family.samples
            if sample.name == counter and label in sample.labels.values()
        )
        return total / self.played

    def phases(self) -> dict[str, float]:
        records = self.server.history()[self.warm_up_rounds :]
        return {
            phase: statistics.median(record.seconds.get(phase, 0.0) for record in records)
            for phase in PHASES
        }


class Narrow(Fedserve):
    """With a `transfer` of fewer bits than float32."""

    def __init__(
        self, workload: Workload, folder: Path, transfer: str, run: Mapping[str, Any]
    ) -> None:
        super().__init__(workload, folder, transfer, run={**run, "transfer": transfer})
        largest = np.abs(update_blocks(range(workload.n))).max()
        self._spacing = float(largest) / _LEVELS[transfer]

    def allowed_error(self, expected: Floats32) -> float:
        """Rounding moves an uploaded value, and so the rule's result, by under one spacing a round.

        What the server's own rounding holds back does not add up, and is under one more.
        """
        return super().allowed_error(expected) + self._spacing * (self.played + 1)


class Private(Fedserve):
    """FedAvg with clipping and noise. The clip is short, so that a model without it is wrong."""

    _CLIP, _MULTIPLIER = 1.0, 0.01

    def __init__(self, workload: Workload, folder: Path, run: Mapping[str, Any]) -> None:
        privacy = {"privacy.clip": self._CLIP, "privacy.noise_multiplier": self._MULTIPLIER}
        super().__init__(workload, folder, "private", run={**run, **privacy})

    def step(self) -> Any:
        updates = update_blocks(range(self.workload.n))
        lengths = np.sqrt(np.square(updates).mean(axis=1, keepdims=True) * self.workload.d)
        return (updates * np.minimum(1, self._CLIP / lengths)).mean(axis=0)

    def allowed_error(self, expected: Floats32) -> float:
        deviation = self._MULTIPLIER * self._CLIP / self.workload.n * self.played**0.5
        return super().allowed_error(expected) + 7 * deviation


class OverTls(Fedserve):
    """Every site is enrolled, and every call carries its token."""

    def prepare(self) -> None:
        state, address = self.server.state_dir, self.server.address
        certify(state, ["127.0.0.1"])
        names = [site_name(site) for site in range(self.workload.n)]
        self._files = enrol(state, names, address, state.parent / "sites", runs=None)

    def client_options(self, site: int) -> dict[str, Any]:
        return {"credentials": self._files[site]}


class Watched(Fedserve):
    """Serves an open dashboard and a scrape of /metrics for every two seconds of rounds.

    That is too little to show between two timings, so its CPU time is measured by itself.
    """

    def __init__(self, workload: Workload, folder: Path, run: Mapping[str, Any]) -> None:
        super().__init__(workload, folder, run=run)
        self._costs: list[float] = []
        self._seen = 0

    def play_timed(self, seconds: float) -> None:
        super().play_timed(seconds)
        if sum(self.wall) >= DASHBOARD_SECONDS * (len(self._costs) + 1):
            self._refresh()

    def _refresh(self) -> None:
        before = cpu_seconds(self.pid)
        for path in ("/api/status", f"/api/rounds?run=default&after={self._seen}", "/metrics"):
            self.server.get(path)
        self._costs.append(cpu_seconds(self.pid) - before)
        self._seen = self.played

    def watching_share(self) -> float:
        """Of the server's CPU time, while rounds follow each other without a pause."""
        while not self._costs:
            self.play_timed(DASHBOARD_SECONDS / 10)
        busy = sum(self.cpu) / sum(self.wall)
        return statistics.median(self._costs) / (DASHBOARD_SECONDS * busy)
