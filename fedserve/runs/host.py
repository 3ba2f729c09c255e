"""The runs that one server hosts."""

import asyncio
import logging
from collections.abc import Callable, Iterable

from fedserve.config import Config, RunConfig
from fedserve.errors import ConfigError, DiskError, FedserveError, unknown_choice
from fedserve.history import RoundRecord
from fedserve.kernels.base import Backend
from fedserve.runs.allowlist import check_allowed
from fedserve.runs.embedding import Embedding
from fedserve.runs.loading import Hosting, Origin
from fedserve.runs.run import Run
from fedserve.store.directory import run_folder, run_names
from fedserve.store.reader import RunReader

log = logging.getLogger("fedserve")


class RunHost:
    def __init__(self, config: Config) -> None:
        self._file, self.config = config, config.server
        self.runs: dict[str, Run] = {}
        self.listeners: list[Callable[[str, RoundRecord], None]] = []
        """Each is called on the event loop with a run's name and each of its rounds."""
        self.admits: Callable[[str, str], bool] = lambda run, client: True
        self.enrolled: Callable[[str], Iterable[str]] = lambda run: ()
        self.spread: Callable[[Backend], Backend] = lambda backend: backend
        self.draining = False
        self._drivers: dict[str, asyncio.Task[None]] = {}
        self._adding = asyncio.Lock()

    def find(self, name: str) -> Run:
        """The name may be empty if there is just one run."""
        if not name and len(self.runs) > 1:
            raise ConfigError(f"name one of the server's runs: {', '.join(sorted(self.runs))}")
        name = name or next(iter(self.runs), "")
        if name not in self.runs:
            raise unknown_choice("run", name[:128], self.runs)
        return self.runs[name]

    async def start(self, embedding: Embedding) -> None:
        """Loads the config's runs, then those that an operator started earlier.

        A mistake in the config stops the server. So does any fault of its only run, but for disk
        trouble; among several, a run with damaged state or missing data is hosted as failed.
        """
        earlier = self._started_by_operators()
        alone = len(self._file.run) + len(earlier) == 1

        def fatal(error: Exception) -> bool:
            if isinstance(error, DiskError):
                return embedding.stepped  # with no clock, nothing would try again
            return alone or isinstance(error, ConfigError)

        for config in self._file.run:
            self._host(await self._loaded(config, "config", embedding, fatal))
        for config in earlier:
            self._host(await self._loaded(config, "operator", Embedding(), lambda _: False))

    def _started_by_operators(self) -> list[RunConfig]:
        configs, state_dir = [], self.config.state_dir
        for name in sorted(set(run_names(state_dir)) - {run.name for run in self._file.run}):
            try:
                with RunReader(run_folder(state_dir, name)) as stored:
                    if stored.fact("origin") != "operator":
                        continue
                    config = RunConfig.parse(stored.fact("config"))
                check_allowed(config, self._file)
                configs.append(config)
            except FedserveError as error:
                log.error("cannot resume: %s", error, extra={"run": name})
        return configs

    async def start_for_operator(self, config: RunConfig) -> Run:
        """A new run, or one of an operator's own that is over, continued with new settings."""
        check_allowed(config, self._file)
        async with self._adding:
            if self.draining:
                raise FedserveError("the server is shutting down")
            old = next(
                (r for r in self.runs.values() if r.name.lower() == config.name.lower()), None
            )
            if old and old.origin == "config":
                raise ConfigError(
                    f"a run named {old.name!r} exists already, in the server's config"
                )
            if old and not (old.name == config.name and (old.over or old.awaits_operator)):
                raise ConfigError(f"a run named {old.name!r} exists already, and is {old.state}")
            run = await self._loaded(config, "operator", Embedding(), lambda _: True)
            if old:
                old.begin_drain()
                await self._drivers[old.name]
                await old.close()
            self._host(run)
            if run.state in ("paused", "stopped"):
                await run.set_state("running")
            return run

    async def _loaded(
        self,
        config: RunConfig,
        origin: Origin,
        embedding: Embedding,
        fatal: Callable[[Exception], bool],
    ) -> Run:
        """An error that is not `fatal` leaves the run failed, for the operator to see."""

        def on_round(record: RoundRecord) -> None:
            for listener in self.listeners:
                listener(config.name, record)

        hosting = Hosting(
            lambda client: self.admits(config.name, client),
            lambda: self.enrolled(config.name),
            lambda wanted: check_allowed(wanted, self._file),
            on_round,
            self.spread,
        )
        run = Run(config, self.config, origin, embedding, hosting)
        try:
            await run.load()
        except BaseException as error:
            if not isinstance(error, Exception) or fatal(error):
                await run.close()
                raise
            await run.fail(error)
        return run

    def _host(self, run: Run) -> None:
        self.runs[run.name] = run
        if not run.embedding.stepped:
            self._drivers[run.name] = asyncio.create_task(run.drive())

    def begin_drain(self) -> None:
        self.draining = True
        for run in self.runs.values():
            run.begin_drain()

    async def close(self) -> None:
        self.draining = True
        async with self._adding:
            self.begin_drain()
            await asyncio.gather(*self._drivers.values())
            for run in self.runs.values():
                await run.close()
