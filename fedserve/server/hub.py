"""The runs that one server hosts."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Sequence

from fedserve.config import RunConfig, ServerConfig
from fedserve.errors import ConfigError, FedserveError, unknown_choice
from fedserve.history import RoundRecord
from fedserve.server.plan import Embedding
from fedserve.server.roundlog import log_round
from fedserve.server.run import Origin, Run
from fedserve.store.directory import run_folder, run_names
from fedserve.store.reader import RunReader

log = logging.getLogger("fedserve")


class Hub:
    def __init__(self, config: ServerConfig) -> None:
        self.config = config
        self.runs: dict[str, Run] = {}
        self.listeners: list[Callable[[Run, RoundRecord], None]] = [log_round]
        self.refused_calls: Counter[str] = Counter()
        """By gRPC status."""
        self.draining = asyncio.Event()
        self._drivers: list[asyncio.Task[None]] = []
        self._adding = asyncio.Lock()

    def find(self, name: str) -> Run:
        if name not in self.runs:
            raise unknown_choice("run", name[:128], self.runs)
        return self.runs[name]

    async def start(self, configs: Sequence[RunConfig], embedding: Embedding) -> None:
        """Loads the config's runs, then those that an operator started earlier."""
        for config in configs:
            await self.add(config, "config", embedding)
        for name in sorted(set(run_names(self.config.state_dir)) - set(self.runs)):
            try:
                with RunReader(run_folder(self.config.state_dir, name)) as stored:
                    origin, config = stored.fact("origin"), RunConfig.parse(stored.fact("config"))
            except FedserveError as error:
                log.error("cannot resume run %s: %s", name, error)
                continue
            if origin == "operator":
                run = Run(config, self.config, origin, Embedding())
                try:
                    await run.load()
                except Exception as error:
                    await run.fail(error)
                self._host(run)

    async def add(self, config: RunConfig, origin: Origin, embedding: Embedding) -> Run:
        async with self._adding:
            if config.name.lower() in map(str.lower, self.runs):
                raise ConfigError(f"a run named {config.name!r} exists already")
            run = Run(config, self.config, origin, embedding)
            try:
                await run.load()
            except BaseException:
                await run.close()
                raise
            self._host(run)
            return run

    def _host(self, run: Run) -> None:
        run.listeners = self.listeners
        self.runs[run.name] = run
        if not run.embedding.stepped:
            self._drivers.append(asyncio.create_task(run.drive(self.draining)))

    def begin_drain(self) -> None:
        self.draining.set()
        for run in self.runs.values():
            run.polls.wake()
            run.changed.set()

    async def close(self) -> None:
        """Commits each round that is complete. Any other stays open on disk, to be resumed."""
        self.begin_drain()
        await asyncio.gather(*self._drivers)
        for run in self.runs.values():
            if not run.embedding.stepped:
                await run.advance(may_open=False)
            await run.close()
