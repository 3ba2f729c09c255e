"""A real server inside a test, a notebook or a simulation."""

import asyncio
import os
import threading
from collections.abc import Coroutine, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self, TypeVar

from numpy.typing import NDArray

from fedserve.config import Config, RunConfig, ServerConfig
from fedserve.errors import ConfigError, FedserveError
from fedserve.history import RoundRecord
from fedserve.kernels.base import Backend
from fedserve.server.app import App
from fedserve.server.plan import Embedding
from fedserve.server.run import Run
from fedserve.store.disk import Disk
from fedserve.store.reader import RunReader
from fedserve.tasks.task import Task

T = TypeVar("T")


@dataclass(frozen=True)
class OpenRound:
    number: int
    selected: list[str]


@cache
def _event_loop(_pid: int) -> asyncio.AbstractEventLoop:
    """One for each process, because grpc.aio's poller does not share well between loops."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="fedserve-server", daemon=True).start()
    return loop


class Server:
    """Serves one run on a free loopback port, for as long as its `with` block lasts.

    `run` holds the keys of a config's `[run]` table, and `settings` those of `[server]`. Without a
    `state_dir`, the state is temporary. Rounds draw from the `roster` (client id -> enrolled
    size) if there is one. A `stepped` server has no clock: rounds open and close when told to.
    """

    def __init__(
        self,
        run: Mapping[str, Any] | None = None,
        *,
        task: Task | None = None,
        roster: Mapping[str, int | None] | None = None,
        stepped: bool = False,
        backend: Backend | None = None,
        disk: Disk | None = None,
        **settings: Any,
    ) -> None:
        self._run_config = RunConfig.parse(dict(run or {}), "run")
        self._settings = {"listen": "127.0.0.1:0", "http": False, **settings}
        self._embedding = Embedding(task, roster, stepped, backend, disk)
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            settings = dict(self._settings)
            if settings.get("state_dir") is None:
                settings["state_dir"] = stack.enter_context(TemporaryDirectory(prefix="fedserve-"))
            config = Config(server=ServerConfig.parse(settings, "server"), run=[self._run_config])
            self.app = App(config, self._embedding)
            self._call(self.app.start())
            stack.callback(lambda: self._call(self.app.stop()))
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, _event_loop(os.getpid())).result()

    @property
    def _run(self) -> Run:
        return self.app.hub.runs[self._run_config.name]

    @property
    def address(self) -> str:
        return self.app.address

    @property
    def state_dir(self) -> Path:
        return self.app.config.server.state_dir

    def wait(self, timeout: float | None = None) -> None:
        """Until the run is over. Raises if it fails, and `TimeoutError` after `timeout` seconds."""
        self._call(asyncio.wait_for(self.app.wait_until_done(), timeout))
        if self._run.state == "failed":
            raise FedserveError(f"the run failed: {self._run.error}")

    def weights(self) -> dict[str, NDArray[Any]]:
        """The latest committed model."""
        with RunReader(self._run.folder) as stored:
            return stored.kept_model()[1].tensors()

    def history(self) -> list[RoundRecord]:
        with RunReader(self._run.folder) as stored:
            return list(stored.history())

    def open_round(self) -> OpenRound:
        self._expect_phase("waiting")
        selected = self._call(self._run.open_round())
        return OpenRound(self._run.live[0].number, selected)

    def close_round(self) -> RoundRecord:
        """The deadline strikes."""
        self._expect_phase("open")
        return self._call(self._run.close_round())

    def _expect_phase(self, phase: str) -> None:
        if not self._embedding.stepped or self._run.over or self._run.live[0].phase != phase:
            raise ConfigError("open_round and close_round take turns, in a running stepped server")
