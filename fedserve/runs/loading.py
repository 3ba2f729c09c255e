"""Holds a run in memory: loads it, saves its progress, and lets go of it when it fails."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal, cast

from fedserve.config import RunConfig, ServerConfig
from fedserve.errors import DiskError, FedserveError, TaskError
from fedserve.history import RoundRecord
from fedserve.kernels.base import Backend
from fedserve.kernels.devices import DeviceChoice
from fedserve.names import error_line, one_line
from fedserve.rounds.machine import RoundMachine
from fedserve.runs.attendance import Attendance
from fedserve.runs.committer import Committer
from fedserve.runs.embedding import Embedding
from fedserve.runs.errors import RunUnavailable
from fedserve.runs.farewell import ExpectedSites
from fedserve.runs.final_evaluation import FinalEvaluation
from fedserve.runs.polls import WaitingPolls
from fedserve.runs.recent import RecentHistory
from fedserve.runs.resume import open_run
from fedserve.runs.setbacks import Setbacks
from fedserve.runs.snapshot import State
from fedserve.runs.steering import Helm
from fedserve.runs.worker import Worker
from fedserve.store.best import has_levelled_off
from fedserve.store.directory import run_folder

Origin = Literal["config", "operator"]
Wish = Literal["running", "paused", "stopped"]


@dataclass(frozen=True)
class Hosting:
    """What a run needs from its server."""

    admits: Callable[[str], bool]
    enrolled: Callable[[], Iterable[str]]
    permit: Callable[[RunConfig], None]
    """Raises for settings that an operator may not give."""
    on_round: Callable[[RoundRecord], None]
    spread: Callable[[Backend], Backend]
    """Over the server's ranks, if it has several."""


@dataclass
class Loaded:
    """All that is discarded when a run fails, and read again from disk."""

    machine: RoundMachine
    committer: Committer
    helm: Helm
    saved_revision: int = 0
    evaluation: FinalEvaluation | None = None
    """Once the final model is on offer."""
    since: float = field(default_factory=time.monotonic)


class Loading:
    """The base of a `Run`: its state, and its way to and from the disk."""

    def __init__(
        self,
        config: RunConfig,
        server: ServerConfig,
        origin: Origin,
        embedding: Embedding,
        hosting: Hosting,
    ) -> None:
        self.config, self.name, self.origin, self.embedding = config, config.name, origin, embedding
        self._given = config
        self.on_round: Callable[[RoundRecord], object] | None = None
        """The task's."""
        self.folder = run_folder(server.state_dir, config.name)
        self._log = logging.LoggerAdapter(logging.getLogger("fedserve"), {"run": config.name})
        self._server, self._hosting, self._admits = server, hosting, hosting.admits
        self._device = DeviceChoice(config.device or server.device, server.threads)
        self._state: State = "failed"
        self._unsaved_wish: Wish | None = None
        self._error: str | None = None
        self._loaded: Loaded | None = None
        self._recent = RecentHistory()
        self._setbacks = Setbacks()
        self._polls = WaitingPolls()
        self._expected = ExpectedSites(server.limits.idle_seconds, config.deadline_seconds)
        self._attendance = Attendance(server.limits.idle_seconds, 2 * server.limits.max_clients)
        self._worker = Worker(config.name)
        self._turn = asyncio.Lock()  # one of: open, close, save, load, pause, stop
        self._changed = asyncio.Event()
        self._transfer_seconds: defaultdict[str, float] = defaultdict(float)
        self._opened_at = time.time()
        self._retries_by_itself = False
        self._draining = False

    @property
    def state(self) -> State:
        return "stalled" if self._state == "running" and self._setbacks.stall else self._state

    @property
    def error(self) -> str | None:
        return self._setbacks.stall if self.state == "stalled" else self._error

    @property
    def over(self) -> bool:
        return self._state in ("finished", "stopped")

    @property
    def offers_final_model(self) -> bool:
        return self.over or (self.config.rounds == 0 and self._state == "running")

    @property
    def awaits_operator(self) -> bool:
        return self._state == "failed" and not self._retries_by_itself

    @property
    def _live(self) -> Loaded:
        if self._loaded is None:
            raise self._unavailable()
        return self._loaded

    def _unavailable(self) -> RunUnavailable:
        return RunUnavailable(f"run {self.name} has failed for now")

    async def load(self) -> None:
        """Starts from what is on disk, just as after a crash."""
        await self._unload()
        try:
            machine, committer, helm = await self._worker.do(self._open)
            self.config, self.on_round = committer.setup.config, committer.setup.task.on_round
        finally:
            self._recent = await self._worker.do(
                lambda: RecentHistory.recall(self.folder, self.config.clients_per_round)
            )
        self._loaded = Loaded(machine, committer, helm, machine.revision)
        self._expected.allow_for(self.config.deadline_seconds)
        self._state = self._unsaved_wish or cast(State, committer.stored_state)
        self._error, self._retries_by_itself, self._opened_at = committer.damage, False, time.time()
        if committer.damage:
            self._log.error("%s", committer.damage)
        setup = committer.setup
        self._log.info(
            "%s: rule %s, %d values, %d rounds committed; %d clients a round, at least %d",
            *(self._state, setup.rule_name, setup.layout.float_count),
            *(committer.version, self.config.clients_per_round, setup.quorum),
        )
        self.evict(lambda client: not self._admits(client), "its access was revoked")
        self._end_if_done()
        if self.over:
            self._expected.recall(self._recent, time.monotonic())
        self._polls.wake()

    def _open(self) -> tuple[RoundMachine, Committer, Helm]:
        def open_on(backend: Backend) -> tuple[RoundMachine, Committer, Helm]:
            run = self._given, self._server, self.origin, self.embedding
            return open_run(*run, self._hosting.permit, self._hosting.spread(backend))

        given = self.embedding.backend
        return open_on(given) if given else self._device.attempt(open_on)

    def evict(self, unwanted: Callable[[str], bool], reason: str) -> None:
        """Ends these clients' assignments, and discards their updates in the open round."""
        if self._loaded:
            machine = self._loaded.machine
            for client in filter(unwanted, {*machine.assigned(), *machine.presence}):
                machine.expel(client, reason)
                machine.presence.forget(client)
                self._expected.forget(client)
            self._changed.set()

    async def _unload(self) -> None:
        if loaded := self._loaded:
            self._loaded = None
            loaded.machine.expel_all("the run was interrupted")
            await self._worker.do(loaded.committer.close)

    async def fail(self, error: Exception) -> None:
        """Nothing committed is lost. Disk trouble is retried; anything else awaits the operator."""
        expected = isinstance(error, FedserveError | OSError)
        self._state = "failed"
        self._error = one_line(str(error), 1000) if expected else error_line(error)
        self._retries_by_itself = isinstance(error, DiskError) or (
            self._retries_by_itself and expected
        )
        self._setbacks.note_failure(time.monotonic())
        advice = (
            "trying again shortly" if self._retries_by_itself else "`fedserve run resume` retries"
        )
        trace = error.__cause__ if isinstance(error, TaskError) else None if expected else error
        self._log.error("failed: %s; %s", self._error, advice, exc_info=trace)
        await self._unload()

    async def _recover(self, error: Exception) -> None:
        """Goes on on the CPU if it may, as after a restart: sites send their updates again."""
        if not (self._loaded and self._device.gives_up_gpu(error)):
            await self.fail(error)
            return
        try:
            await self.load()
        except Exception as on_cpu:
            await self.fail(on_cpu)
        self._changed.set()

    @asynccontextmanager
    async def _taking_turn(self) -> AsyncIterator[None]:
        """An exception fails the run or moves it to the CPU, and goes on to the caller."""
        async with self._turn:
            try:
                yield
            except Exception as error:
                await self._recover(error)
                raise

    async def _report_fault(self, loaded: Loaded, error: Exception) -> None:
        """From outside a turn. Many callers may meet one fault, and only the first counts."""
        async with self._turn:
            if self._loaded is loaded:
                await self._recover(error)

    async def _loading(self) -> None:
        """Waits while new settings are taken up, which is no failure to report."""
        if self._loaded is None and self._state != "failed":
            async with self._turn:
                pass

    async def _save_progress(self) -> None:
        loaded = self._live
        machine, revision = loaded.machine, loaded.machine.revision
        if revision != loaded.saved_revision:
            progress, to_hold = machine.progress(), machine.left_behind()
            await self._worker.do(lambda: loaded.committer.save_progress(progress, to_hold))
            loaded.saved_revision = revision

    async def _saved(self, loaded: Loaded) -> None:
        """Returns once all that the machine has been told is on disk, or raises `RunUnavailable`.

        Callers that wait together share one write.
        """
        revision = loaded.machine.revision

        async def save() -> None:
            with suppress(Exception):
                async with self._taking_turn():
                    if self._loaded is loaded and loaded.saved_revision < revision:
                        await self._save_progress()

        if loaded.saved_revision < revision:
            await asyncio.shield(save())  # a caller's hanging up must not hide a failed write
        if loaded.saved_revision < revision:
            raise self._unavailable()

    @property
    def stopped_early(self) -> bool:
        return bool(self._loaded and has_levelled_off(self._loaded.committer.scores, self.config))

    @property
    def is_out_of_budget(self) -> bool:
        """Whether too few sites can afford another round, of all that the run knows."""
        if not (self._loaded and (ledger := self._loaded.committer.ledger) and ledger.exhausted):
            return False
        machine, quorum = self._loaded.machine, self._loaded.committer.setup.quorum
        if not (known := set(self.embedding.roster or self._hosting.enrolled())):
            if time.monotonic() - self._loaded.since < self.config.start_wait_seconds:
                return False  # sites that have never taken part may be on their way back
            known = {*ledger.sites(), *machine.presence, *machine.assigned()}
        return len(known - ledger.exhausted) < quorum

    def _end_if_done(self) -> None:
        machine, committer, goal = self._live.machine, self._live.committer, self.config.rounds
        if self._state != "finished" and goal != 0:
            if goal and committer.version >= goal:
                self._state = "finished"
                self._log.info("finished after %d rounds", committer.version)
            elif self.stopped_early:
                self._state = "finished"
                self._log.info("stopped early after %d rounds", committer.version)
            elif self.is_out_of_budget:
                self._state = "finished"
                self._log.info("finished: too few sites have privacy budget left")
        if self.over or goal == 0:
            machine.expel_all("the run is over")
            self._live.saved_revision = machine.revision  # a run that is continued takes them back
            committer.rows.close()
            self._polls.wake()

    async def _save_wish(self) -> None:
        """A full disk does not keep the operator from pausing a run."""
        if wish := self._unsaved_wish:
            committer = self._live.committer
            try:
                await self._worker.do(lambda: committer.save_state(wish))
                self._unsaved_wish, self._error = None, committer.damage
            except DiskError as error:
                self._error = one_line(f"a restart would forget that it is {wish}: {error}")
                self._setbacks.note_failure(time.monotonic())
