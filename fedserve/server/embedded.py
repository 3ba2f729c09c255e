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
from fedserve.history import RoundRecord
from fedserve.kernels.base import Backend
from fedserve.runs.embedding import Embedding
from fedserve.runs.run import Run
from fedserve.server.app import App
from fedserve.store.disk import Disk
from fedserve.store.reader import RunReader
from fedserve.tasks.task import Task

T = TypeVar("T")

_FAREWELL_SECONDS = 10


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
    A run that is given a `backend` never leaves it for the CPU, as one on `device = "auto"` does.
    A `noise_seed` makes a private run repeatable, for simulations, and voids its guarantee.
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
        noise_seed: int | None = None,
        **settings: Any,
    ) -> None:
        self._run_config = RunConfig.parse(dict(run or {}), "run")
        self._settings = {"listen": "127.0.0.1:0", "http": False, **settings}
        self._embedding = Embedding(task, roster, stepped, backend, disk, noise_seed)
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
        return self.app.host.runs[self._run_config.name]

    @property
    def address(self) -> str:
        return self.app.status.address

    @property
    def state_dir(self) -> Path:
        return self.app.config.server.state_dir

    def wait(self, timeout: float | None = None) -> None:
        """Until the run is over. Raises if it fails or stalls, or `timeout` seconds pass."""
        self._call(asyncio.wait_for(self.app.wait_until_done(), timeout))
        self._call(self.app.wait_for_sites(_FAREWELL_SECONDS))
        self.app.raise_for_trouble()

    @property
    def is_over(self) -> bool:
        return self._run.over

    def weights(self) -> dict[str, NDArray[Any]]:
        """The latest committed model."""
        with RunReader(self._run.folder) as stored:
            return stored.kept_model()[1].tensors()

    def history(self) -> list[RoundRecord]:
        with RunReader(self._run.folder) as stored:
            return list(stored.history())

    def open_round(self) -> OpenRound:
        return OpenRound(*self._call(self._run.open_round()))

    def close_round(self) -> RoundRecord:
        """The deadline strikes."""
        return self._call(self._run.close_round())
