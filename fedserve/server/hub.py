"""The runs that one server hosts."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fedserve.config import Config, RunConfig
from fedserve.errors import ConfigError, FedserveError, unknown_choice
from fedserve.history import RoundRecord
from fedserve.rounds.machine import RoundMachine
from fedserve.server.aggregator import Aggregator
from fedserve.server.allowance import check_allowed
from fedserve.server.ledger import Ledger
from fedserve.server.plan import Embedding
from fedserve.server.refusals import CallRefused
from fedserve.server.roundlog import log_round
from fedserve.server.run import Run
from fedserve.store.directory import run_folder, run_names
from fedserve.store.reader import RunReader

log = logging.getLogger("fedserve")


class Hub:
    def __init__(self, config: Config) -> None:
        self._file, self.config = config, config.server
        self.runs: dict[str, Run] = {}
        self.ledgers: dict[str, Ledger] = {}
        self.facts: dict[str, Any] = {}
        """What `status` says about the server as a whole."""
        self.listeners: list[Callable[[Run, RoundRecord], None]] = [log_round, self._enter]
        self.refused_calls: Counter[str] = Counter()
        """By gRPC status."""
        self.draining = asyncio.Event()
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

    @staticmethod
    def live(run: Run) -> tuple[RoundMachine, Aggregator] | None:
        """None while the run is loading or has failed."""
        try:
            return run.live
        except CallRefused:
            return None

    def _enter(self, run: Run, record: RoundRecord) -> None:
        self.ledgers[run.name].add(record)

    async def start(self, embedding: Embedding) -> None:
        """Loads the config's runs, then those that an operator started earlier.

        A mistake in the config stops the server. So does any fault of its only run; among several,
        a run with damaged state or missing data is hosted as failed.
        """
        earlier = self._started_by_operators()
        fatal = ConfigError if len(self._file.run) + len(earlier) > 1 else Exception
        for config in self._file.run:
            await self._host(await _loaded(Run(config, self.config, "config", embedding), fatal))
        for config in earlier:
            await self._host(await _loaded(Run(config, self.config, "operator", Embedding()), ()))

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
            if self.draining.is_set():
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
            run = await _loaded(Run(config, self.config, "operator", Embedding()), Exception)
            await self._host(run)
            if old:
                await old.close()
            if run.state in ("paused", "stopped"):
                await run.set_state("running")
            return run

    async def _host(self, run: Run) -> None:
        ledger = Ledger()
        with suppress(FedserveError):  # a run whose history cannot be read has failed already
            await asyncio.to_thread(ledger.recall, run.folder, run.config.clients_per_round)
        run.listeners = self.listeners
        self.runs[run.name], self.ledgers[run.name] = run, ledger
        if replaced := self._drivers.pop(run.name, None):
            replaced.cancel()
        if not run.embedding.stepped:
            self._drivers[run.name] = asyncio.create_task(run.drive(self.draining))

    def begin_drain(self) -> None:
        self.draining.set()
        for run in self.runs.values():
            run.polls.wake()
            run.changed.set()

    async def close(self) -> None:
        """Commits each round that is complete. Any other stays open on disk, to be resumed."""
        self.begin_drain()
        async with self._adding:
            await asyncio.gather(*self._drivers.values())
            for run in self.runs.values():
                if not run.embedding.stepped:
                    await run.advance(may_open=False)
                await run.close()


async def _loaded(run: Run, fatal: type[Exception] | tuple[()]) -> Run:
    """Loads `run`. An error that is not `fatal` leaves it failed, for the operator to see."""
    try:
        await run.load()
    except BaseException as error:
        if isinstance(error, fatal) or not isinstance(error, Exception):
            await run.close()
            raise
        await run.fail(error)
    return run
