"""What the proofs share: a model that needs no torch, honest sites, and a server process."""

import json
import re
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

import fedserve
from bench.rounds.processes import kill_family
from fedserve.store.directory import run_folder
from fedserve.store.reader import RunReader
from tests.resilience.findings import Findings, Stuck

T = TypeVar("T")
Model = dict[str, NDArray[Any]]

PATIENCE_SECONDS = 180
"""Anything slower counts as a hang. It allows for a machine that is busy with other work."""
STATEFUL_RUN = {"rule": "foolsgold", "optimizer": "fedadam"}


def make_model(values: int) -> Model:
    return {"weight": np.zeros(values, np.float32), "steps": np.zeros(1, np.int64)}


def wait_for(condition: Callable[[], T], what: str, seconds: float = PATIENCE_SECONDS) -> T:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise Stuck(f"waited {seconds:g} s for {what}")
        time.sleep(0.02)
    return result


class Deployment:
    """A folder with a config, its weights, its state directory and the server's log."""

    def __init__(self, folder: Path, values: int, **limits: Any) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.config, self.log = folder / "fedserve.toml", folder / "server.log"
        self.state_dir = folder / "state"
        self.run_folder = run_folder(self.state_dir, "default")
        self._limits = limits
        self.server: dict[str, Any] = {"http": False, "device": "cpu", "threads": 1}
        save_file(make_model(values), folder / "initial.safetensors")
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"

    def configure(self, **run: Any) -> None:
        tables: dict[str, Mapping[str, Any]] = {
            "server": {"listen": self.address, **self.server},
            "server.limits": self._limits,
            "run": {"weights": "initial.safetensors", **run},
        }
        lines = []
        for name, table in tables.items():
            lines += [f"[{name}]", *(f"{key} = {json.dumps(v)}" for key, v in table.items())]
        self.config.write_text("\n".join(lines))

    @contextmanager
    def serving(self, *python: str) -> Iterator[subprocess.Popen[bytes]]:
        """`fedserve serve`, from the moment that it listens. `python` may be a launcher."""
        command = [*(python or [sys.executable]), "-m", "fedserve", "serve", str(self.config)]
        with self.log.open("ab") as log:
            start = log.tell()
            process = subprocess.Popen(command, stdout=log, stderr=log)

        def listening() -> bool:
            if process.poll() is not None:
                raise Stuck(f"the server did not start: {self.log.read_text()[-500:]}")
            return b"listening on" in self.log.read_bytes()[start:]

        try:
            wait_for(listening, "the server to listen")
            yield process
        finally:
            kill_family(process)
            process.wait()

    def check_log(self, findings: Findings, expected: str = "^$") -> None:
        """Lines that match `expected` are no fault."""
        log = re.sub(f"(?m)^.*{expected}.*$", "", self.log.read_text(errors="replace"))
        if sign := re.search(r"(?m)^.*(Traceback| ERROR )", log):
            findings.broken.append(f"the log shows: {log[sign.start() :][:1500]}")


class HonestSite(threading.Thread):
    """A NumPy client. Each training draws new noise, so training twice would change the run."""

    def __init__(self, address: str, index: int, values: int, after: Sequence[Any] = ()) -> None:
        """In each round, it lets the sites in `after` answer first."""
        super().__init__(name=f"site-{index}", daemon=True)
        self.model = make_model(values)
        self.trainings: Counter[int] = Counter()
        self.error: Exception | None = None
        self._address, self._index, self._after = address, index, after
        self.start()

    def run(self) -> None:
        noise = np.random.default_rng(self._index)
        weight = self.model["weight"]
        goal = noise.standard_normal(weight.shape, np.float32)
        try:
            with fedserve.Client(
                self._address, self.name, patience_seconds=PATIENCE_SECONDS
            ) as client:
                for round_ in client.rounds(self.model):
                    self.trainings[round_.number] += 1
                    weight += 0.1 * (goal - weight + noise.random(weight.shape, np.float32))
                    self.model["steps"] += 1
                    for site in self._after:
                        site.await_answer(round_.number)
                    if not round_.submit(num_examples=10 + self._index):
                        raise Stuck(f"it was told that round {round_.number} came too late")
        except Exception as error:
            self.error = error


def check_sites(sites: Sequence[Any], rounds: int, findings: Findings, label: str = "") -> None:
    """Waits for them to finish. Each must have trained just once in each round."""
    for site in sites:
        trained = -1
        while site.is_alive() and len(site.trainings) > trained:  # slow is no hang
            trained = len(site.trainings)
            site.join(PATIENCE_SECONDS)
        if site.is_alive() or site.error:
            raise Stuck(f"{label}{site.name} did not finish: {site.error or 'it hangs'}")
        findings.require(
            site.trainings == Counter(range(1, rounds + 1)),
            f"{label}{site.name} trained {site.trainings.total()} times for {rounds} rounds",
        )


def fingerprint(stored: RunReader, number: int | None = None) -> dict[str, str]:
    """Checksums of the model, the optimiser's moments and each of the rule's vectors."""
    return {key: file.checksum for key, file in stored.contents(number).items()}


def outcome(folder: Path) -> tuple[list[object], dict[str, str], bytes]:
    """All that two runs must share to count as the same."""
    with RunReader(folder) as stored:
        history: list[object] = [
            (record.number, record.status, record.model_hash, record.clients)
            for record in stored.history()
        ]
        return history, fingerprint(stored), stored.kept_model()[1].floats.tobytes()
