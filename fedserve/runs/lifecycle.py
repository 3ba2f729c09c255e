"""A run on the event loop: gives its state machine a clock, and carries out what it decides."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, cast

from fedserve.config import RunConfig, ServerConfig
from fedserve.errors import ConfigError, DiskError, FedserveError, TaskError
from fedserve.history import RUN_STOPPED, Change, RoundRecord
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

_TICK_SECONDS = 0.2


@dataclass(frozen=True)
class Hosting:
    """What a run needs from its server."""

    admits: Callable[[str], bool]
    enrolled: Callable[[], Iterable[str]]
    permit: Callable[[RunConfig], None]
    """Raises for settings that an operator may not give."""
    on_round: Callable[[RoundRecord], None]


@dataclass
class Loaded:
    """All that is discarded when a run fails, and read again from disk."""

    machine: RoundMachine
    committer: Committer
    helm: Helm
    saved_revision: int = 0
    evaluation: FinalEvaluation | None = None
    """Once the final model is on offer."""


class Lifecycle:
    """The half of a `Run` that no site calls."""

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
        self._fault: Exception | None = None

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
            arguments = self._given, self._server, self.origin, self.embedding, self._hosting.permit
            machine, committer, helm = await self._worker.do(lambda: open_run(*arguments))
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

    @asynccontextmanager
    async def _taking_turn(self) -> AsyncIterator[None]:
        """An exception fails the run, and goes on to the caller."""
        async with self._turn:
            try:
                yield
            except Exception as error:
                await self.fail(error)
                raise

    async def drive(self) -> None:
        """Opens and closes rounds by the clock, until `begin_drain`."""
        while not self._draining:
            self._changed.clear()
            await self._advance()
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK_SECONDS):
                    await self._changed.wait()

    def begin_drain(self) -> None:
        self._draining = True
        self._polls.wake()
        self._changed.set()

    async def close(self) -> None:
        """Commits a round that is complete. Any other stays open on disk, to be resumed."""
        self.begin_drain()
        await self._advance()
        async with self._turn:
            await self._unload()
        self._worker.close()

    async def _advance(self) -> None:
        with suppress(Exception):
            async with self._taking_turn():
                await self._take_next_step()

    async def _take_next_step(self) -> None:
        fault, self._fault = self._fault, None
        if fault and self._loaded:
            raise fault
        may_begin = not self._draining and time.monotonic() >= self._setbacks.not_before
        if self._loaded is None:
            if self._retries_by_itself and may_begin:
                await self.load()
            return
        if may_begin or self._draining:
            await self._save_wish()
        if self.offers_final_model:
            await self._follow_evaluation()
            return
        machine = self._loaded.machine
        if machine.ready_to_close(time.monotonic()) and not self.embedding.stepped:
            await self._close_round()
            self._changed.set()
        elif may_begin and self._state == "running" and self.config.rounds != 0:
            if machine.ready_to_open(time.monotonic()):
                await self._open_round()
            elif self.config.buffer_size:
                weights = self._loaded.committer.sampling_weights()
                await self._announce(machine.top_up(time.monotonic(), weights))
        await self._save_progress()

    async def open_round(self) -> tuple[int, list[str]]:
        """In a stepped run. Returns the round's number and clients."""
        self._expect_phase("waiting")
        async with self._taking_turn():
            selected = await self._open_round()
            return self._live.machine.number, selected

    async def close_round(self) -> RoundRecord:
        """In a stepped run."""
        self._expect_phase("open")
        async with self._taking_turn():
            return await self._close_round()

    def _expect_phase(self, phase: str) -> None:
        if not self.embedding.stepped or self.over or self._live.machine.phase != phase:
            raise ConfigError("open_round and close_round take turns, in a running stepped server")

    async def _open_round(self) -> list[str]:
        machine, committer = self._live.machine, self._live.committer
        training = await self._training_in(machine.number + 1)
        model = committer.version, committer.model.hash
        selected = machine.open(time.monotonic(), *model, committer.sampling_weights(), training)
        self._opened_at = time.time()
        self._log.debug("round %d: opened for %d clients", machine.number, len(selected))
        await self._announce(selected)
        return selected

    async def _training_in(self, number: int) -> str:
        committer = self._live.committer
        if committer.setup.task.schedule is None:  # which spares a turn of the event loop
            return committer.training_in(number)
        return await self._worker.do(lambda: committer.training_in(number))

    async def _announce(self, selected: list[str]) -> None:
        await self._save_progress()
        self._polls.wake(selected)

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

    async def _close_round(self) -> RoundRecord:
        loaded = self._live
        machine, opened_at = loaded.machine, self._opened_at
        closed = machine.close(time.monotonic())
        progress, to_hold, revision = machine.progress(), machine.left_behind(), machine.revision
        seconds, self._transfer_seconds = self._transfer_seconds, defaultdict(float)
        record = await self._worker.do(
            lambda: loaded.committer.finish(
                closed, progress, to_hold, opened_at, seconds, self.over
            )
        )
        loaded.saved_revision = revision
        machine.settle(closed)
        self._recent.add(record)
        if record.status == "committed":
            self._setbacks = Setbacks()
        elif not self.embedding.stepped:
            self._setbacks.note_abandoned(record, time.monotonic())
        self._hosting.on_round(record)
        if self.state == "stalled":
            self._log.error("stalled: %s", self.error)
        await self._take_up_settings()
        self._end_if_done()
        return record

    @property
    def stopped_early(self) -> bool:
        return bool(self._loaded and has_levelled_off(self._loaded.committer.scores, self.config))

    def _end_if_done(self) -> None:
        machine, committer, goal = self._live.machine, self._live.committer, self.config.rounds
        if self._state != "finished" and goal != 0:
            if goal and committer.version >= goal:
                self._state = "finished"
                self._log.info("finished after %d rounds", committer.version)
            elif self.stopped_early:
                self._state = "finished"
                self._log.info("stopped early after %d rounds", committer.version)
        if self.over or goal == 0:
            machine.expel_all("the run is over")
            self._live.saved_revision = machine.revision  # a run that is continued takes them back
            committer.rows.close()
            self._polls.wake()

    async def _evaluation(self) -> FinalEvaluation:
        loaded = self._live
        if loaded.evaluation is None:
            number = loaded.machine.number
            loaded.evaluation = await self._worker.do(
                lambda: loaded.committer.final_evaluation(number)
            )
        return loaded.evaluation

    async def _save_evaluation(self) -> None:
        committer, evaluation = self._live.committer, await self._evaluation()
        if not evaluation.is_saved:
            record = evaluation.record(committer.setup.rule_name, committer.round, self.config)
            evaluation.is_saved = True
            await self._worker.do(lambda: committer.save_evaluation(record))
            evaluation.unannounced = record
            self._recent.add(record)

    async def _follow_evaluation(self) -> None:
        """Ends a run that only evaluates. Listeners are told once no more sites are expected."""
        if self.over and self._live.evaluation is None:
            return
        evaluation, awaits_others = await self._evaluation(), self._expected.any(time.monotonic())
        if not self.over and evaluation.is_enough(
            self.config, self._live.committer.setup.quorum, awaits_others
        ):
            self._state = "finished"
            self._log.info("finished: %d sites have evaluated the model", len(evaluation.reports))
        if evaluation.unannounced and (self._draining or (self.over and not awaits_others)):
            record, evaluation.unannounced = evaluation.unannounced, None
            self._hosting.on_round(record)

    async def steer(self, settings: Mapping[str, Any], by: str) -> list[Change]:
        """Returns the changes that await the next round. A mistake leaves the run as it is."""
        async with self._turn:
            if (loaded := self._loaded) is None:
                raise FedserveError(
                    f"run {self.name} has failed; mend its config, or resume it first"
                )
            number = loaded.machine.number + 1
            changes = await self._worker.do(lambda: loaded.helm.steer(settings, by, number))
        async with self._taking_turn():
            await self._take_up_settings()
        self._changed.set()
        return changes

    async def _take_up_settings(self) -> None:
        """Between rounds, by loading the run again. To its sites that is a moment's restart."""
        loaded = self._live
        is_between = loaded.machine.phase == "waiting" or self.offers_final_model
        if loaded.helm.pending and is_between and not self._draining:
            self._setbacks = Setbacks()
            await self.load()

    async def set_state(self, wish: Wish) -> None:
        """A paused run completes its open round; a stopped one abandons it."""
        if self._state == "finished":
            limit = "early_stop_rounds" if self.stopped_early else "rounds"
            raise FedserveError(f"run {self.name} is finished; raise `{limit}` to continue it")
        try:
            async with self._taking_turn():
                await self._obey(wish)
        except DiskError:
            pass  # the wish stands, and the run is loaded with it
        except Exception as error:
            self._unsaved_wish = None
            raise FedserveError(self._error) from error
        self._log.info("%s by the operator", "resumed" if wish == "running" else wish)
        self._changed.set()

    async def _obey(self, wish: Wish) -> None:
        self._unsaved_wish, self._setbacks = wish, Setbacks()
        if self._loaded is None or (self.over and wish != "stopped"):
            await self.load()
        self._state = wish
        await self._save_wish()
        if wish == "stopped" and self._live.machine.phase == "open" and self.config.rounds != 0:
            self._live.machine.expel_all(RUN_STOPPED)
            await self._close_round()
        self._end_if_done()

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
