"""A real `fedserve serve` process, with its state in a temporary folder."""

import json
import subprocess
from collections.abc import Mapping
from contextlib import ExitStack, closing
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bench.rounds.processes import (
    CHECKOUT,
    PATIENCE_SECONDS,
    free_address,
    kill_family,
    python_for,
    wait_until_listening,
)
from bench.rounds.workload import Workload
from fedserve.errors import FedserveError
from fedserve.history import RoundRecord
from fedserve.store.directory import run_folder
from fedserve.store.reader import RunReader


def _table(name: str, keys: Mapping[str, Any]) -> str:
    """A key whose value is None keeps its default."""
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in keys.items() if value is not None)
    return "".join([f"[{name}]\n", *lines])


class ServerProcess:
    """It lasts as long as `stack`. The disk under `folder` is what commits are timed on."""

    def __init__(
        self,
        stack: ExitStack,
        folder: Path,
        workload: Workload,
        server: Mapping[str, Any],
        run: Mapping[str, Any],
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._stack = stack
        self._home = Path(stack.enter_context(TemporaryDirectory(dir=folder))).resolve()
        self.address, self.http = free_address(), free_address()
        self.config, self.state_dir = self._home / "fedserve.toml", self._home / "state"
        server = {"listen": self.address, "http": self.http, "device": "cpu", **server}
        run = {
            "task": "bench.rounds.workload:make_task",
            "rule": workload.rule,
            "clients_per_round": workload.n,
            "min_clients": workload.n,
            "deadline_seconds": 86_400,  # a round stays open while others take their turns
            "keep_checkpoints": 2,  # so that every timed round also removes one
            **run,
        }
        sizes = run.pop("task_params", {"d": workload.d, "tensors": workload.tensors})
        self.config.write_text(
            _table("server", server) + _table("run", run) + _table("run.task_params", sizes)
        )

    def start(self, ranks: int = 1) -> int:
        log = self._home / "log"
        with log.open("w") as output:
            command = [*python_for(ranks), "-m", "fedserve", "serve", str(self.config)]
            process = subprocess.Popen(command, cwd=CHECKOUT, stdout=output, stderr=output)
        self._stack.enter_context(process)
        self._stack.callback(kill_family, process)
        wait_until_listening(
            self.address,
            lambda: None if process.poll() is None else log.read_text().strip() or "it died",
        )
        return process.pid

    def get(self, path: str) -> str:
        with closing(HTTPConnection(self.http, timeout=PATIENCE_SECONDS)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            if response.status != HTTPStatus.OK:
                raise FedserveError(f"{path} answered {response.status}")
            return response.read().decode()

    def history(self) -> list[RoundRecord]:
        with RunReader(run_folder(self.state_dir, "default")) as stored:
            return list(stored.history())
