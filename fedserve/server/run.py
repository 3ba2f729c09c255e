"""One run on the event loop: gives its state machine a clock, and carries out what it decides."""

import asyncio
import logging
import sqlite3
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import grpc

from fedserve.config import RunConfig, ServerConfig
from fedserve.errors import FedserveError
from fedserve.history import RoundRecord
from fedserve.names import one_line
from fedserve.rounds.machine import RoundMachine
from fedserve.server.aggregator import Aggregator
from fedserve.server.logs import current_run
from fedserve.server.plan import Embedding, make_plan
from fedserve.server.polls import WaitingPolls
from fedserve.server.refusals import CallRefused
from fedserve.server.resume import open_store
from fedserve.store.directory import run_folder
from fedserve.store.disk import Disk

State = Literal["running", "paused", "stopped", "finished", "failed"]
Origin = Literal["config", "operator"]
T = TypeVar("T")

_TICK_SECONDS = 0.2
_MAX_BACKOFF_SECONDS = 10.0


@dataclass
class Traffic:
    """Totals since the server started."""

    uploaded_bytes: int = 0
    downloaded_bytes: int = 0
    refusals: Counter[str] = field(default_factory=Counter)


class Run:
    def __init__(
        self, config: RunConfig, server: ServerConfig, origin: Origin, embedding: Embedding
    ) -> None:
        self.config, self.name, self.origin, self.embedding = config, config.name, origin, embedding
        self.folder = run_folder(server.state_dir, config.name)
        self.log = logging.LoggerAdapter(logging.getLogger("fedserve"), {"run": config.name})
        self.state: State = "failed"
        self.error: str | None = None
        self.last_record: RoundRecord | None = None
        self.listeners: list[Callable[[Run, RoundRecord], None]] = []
        self.polls = WaitingPolls()
        self.traffic = Traffic()
        self.transfer_seconds: defaultdict[str, float] = defaultdict(float)
        self.changed = asyncio.Event()
        self._server = server
        self._live: tuple[RoundMachine, Aggregator] | None = None
        self._worker = ThreadPoolExecutor(1, "fedserve-run", current_run.set, (config.name,))
        self._turn = asyncio.Lock()  # one of: open, close, load, pause, stop
        self._opened_at = time.time()
        self._setbacks = 0
        self._not_before = 0.0
        self._retry_load = False
        self._fault: Exception | None = None

    @property
    def live(self) -> tuple[RoundMachine, Aggregator]:
        if self._live is None:
            raise CallRefused(grpc.StatusCode.UNAVAILABLE, f"run {self.name} has failed for now")
        return self._live

    @property
    def over(self) -> bool:
        return self.state in ("finished", "stopped")

    @property
    def awaits_operator(self) -> bool:
        return self.state == "failed" and not self._retry_load

    async def _off_loop(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._worker, work)

    async def load(self) -> None:
        """Starts from what is on disk, just as after a crash."""
        await self._unload()
        self._live, self.state = await self._off_loop(self._read)
        machine, aggregator = self._live
        self.error, self._retry_load, self._opened_at = aggregator.damage, False, time.time()
        if aggregator.damage:
            self.log.error("%s", aggregator.damage)
        self.log.info(
            "%s: rule %s, %d values, %d rounds committed; %d clients a round, at least %d",
            *(self.state, aggregator.plan.meaning["rule"], aggregator.plan.layout.float_count),
            *(aggregator.version, self.config.clients_per_round, machine.policy.quorum),
        )
        self._end_if_done()
        self.polls.wake()

    def _read(self) -> tuple[tuple[RoundMachine, Aggregator], State]:
        plan, model = make_plan(self.config, self._server, self.embedding)
        budget = self._server.memory_budget_mb
        with ExitStack() as on_error:
            store = on_error.enter_context(
                open_store(self.folder, plan, model, self.origin, self.embedding.disk or Disk())
            )
            del model
            aggregator = Aggregator(plan, store, budget and budget << 20)
            on_error.pop_all()
        machine = RoundMachine(plan.policy, self.embedding.roster)
        progress = store.fact("progress")
        machine.restore(progress, time.monotonic(), aggregator.version, aggregator.model.hash)
        self.last_record = next(store.history(last=1), None)
        return (machine, aggregator), store.fact("state")

    async def _unload(self) -> None:
        if self._live:
            (machine, aggregator), self._live = self._live, None
            machine.expel_all("the run was interrupted")
            await self._off_loop(aggregator.close)

    async def close(self) -> None:
        async with self._turn:
            await self._unload()
        self._worker.shutdown()

    async def fail(self, error: Exception) -> None:
        """Nothing committed is lost. Disk trouble is retried; anything else awaits the operator."""
        expected = isinstance(error, FedserveError | OSError | sqlite3.Error)
        self.state = "failed"
        self.error = one_line(str(error) if expected else f"{type(error).__name__}: {error}")
        self._retry_load = isinstance(error, OSError | sqlite3.OperationalError) or (
            self._retry_load and expected
        )
        self._back_off()
        advice = "trying again shortly" if self._retry_load else "`fedserve run resume` retries"
        self.log.error("failed: %s; %s", self.error, advice, exc_info=None if expected else error)
        await self._unload()

    def report(self, error: Exception) -> CallRefused:
        """For a fault outside the driver, such as a device's. Returns what to tell the caller."""
        self._fault = error
        self.changed.set()
        return CallRefused(grpc.StatusCode.UNAVAILABLE, f"run {self.name} has failed for now")

    def _back_off(self) -> None:
        self._setbacks += 1
        pause = 0.05 * 2 ** min(self._setbacks, 10)
        self._not_before = time.monotonic() + min(pause, _MAX_BACKOFF_SECONDS)

    async def drive(self, draining: asyncio.Event) -> None:
        while not draining.is_set():
            self.changed.clear()
            await self.advance(may_open=True)
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK_SECONDS):
                    await self.changed.wait()

    async def advance(self, may_open: bool) -> None:
        async with self._turn:
            try:
                await self._advance(may_open and time.monotonic() >= self._not_before)
            except Exception as error:
                await self.fail(error)

    async def _advance(self, may_open: bool) -> None:
        fault, self._fault = self._fault, None
        if fault and self._live:
            raise fault
        if self._live is None:
            if self._retry_load and may_open:
                await self.load()
            return
        if self.over:
            return
        machine, aggregator = self._live
        if machine.ready_to_close(time.monotonic()):
            await self.close_round()
            self.changed.set()
        elif may_open and self.state == "running":
            if machine.ready_to_open(time.monotonic()):
                await self.open_round()
            elif self.config.buffer_size:
                weights = aggregator.plan.rule.sampling_weights(aggregator.notes)
                await self._announce(machine.top_up(time.monotonic(), weights))

    async def open_round(self) -> list[str]:
        machine, aggregator = self.live
        weights = aggregator.plan.rule.sampling_weights(aggregator.notes)
        selected = machine.open(
            time.monotonic(), aggregator.version, aggregator.model.hash, weights
        )
        self._opened_at = time.time()
        self.log.debug("round %d: opened for %d clients", machine.number, len(selected))
        await self._announce(selected)
        return selected

    async def _announce(self, selected: list[str]) -> None:
        if selected:
            machine, aggregator = self.live
            progress = machine.snapshot()
            await self._off_loop(lambda: aggregator.store.save_progress(progress))
            self.polls.wake(selected)

    async def close_round(self) -> RoundRecord:
        machine, aggregator = self.live
        closed = machine.close(time.monotonic())
        rule = aggregator.plan.meaning["rule"]
        record = RoundRecord(closed.number, "committed", rule, self._opened_at, time.time())
        record.clients = closed.records
        record.seconds = {"collect": record.closed_at - record.opened_at, **self.transfer_seconds}
        self.transfer_seconds.clear()
        progress = machine.snapshot()
        await self._off_loop(lambda: aggregator.finish(closed, record, progress))
        machine.settle(closed)
        self.last_record = record
        if record.status == "committed":
            self._setbacks = 0
        else:
            self._back_off()
        for listener in self.listeners:
            listener(self, record)
        self._end_if_done()
        return record

    def _end_if_done(self) -> None:
        machine, aggregator = self.live
        if self.config.rounds and aggregator.version >= self.config.rounds:
            self.state = "finished"
            self.log.info("finished after %d rounds", aggregator.version)
        if self.over:
            machine.expel_all("the run is over")
            aggregator.rows.close()
            self.polls.wake()

    async def set_state(self, state: Literal["running", "paused", "stopped"]) -> None:
        """A paused run completes its open round; a stopped one abandons it."""
        async with self._turn:
            if self.state == "finished":
                raise FedserveError(f"run {self.name} is finished; raise `rounds` to continue it")
            try:
                if self._live is None or (self.over and state != "stopped"):
                    await self.load()
                machine, aggregator = self.live
                await self._off_loop(lambda: aggregator.store.set_facts(state=state))
                if state == "stopped" and machine.phase == "open":
                    machine.expel_all("the run was stopped")
                    await self.close_round()
            except Exception as error:
                await self.fail(error)
                raise FedserveError(self.error) from error
            self.state, self._not_before = state, 0.0
            self.log.info("%s by the operator", "resumed" if state == "running" else state)
            self._end_if_done()
            self.changed.set()
