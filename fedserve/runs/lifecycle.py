"""A run on the event loop: gives its state machine a clock, and carries out what it decides."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fedserve.errors import ConfigError, DiskError, FedserveError
from fedserve.history import RUN_STOPPED, Change, RoundRecord
from fedserve.runs.final_evaluation import FinalEvaluation
from fedserve.runs.loading import Loading, Wish
from fedserve.runs.setbacks import Setbacks

_TICK_SECONDS = 0.2


class Lifecycle(Loading):
    """What the clock and the operator do to a `Run`."""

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
            elif machine.barred and machine.phase == "waiting":
                self._end_if_done()
        await self._save_progress()

    async def open_round(self) -> tuple[int, list[str]]:
        """In a stepped run. Returns the round's number and clients."""
        self._expect_phase("waiting")
        async with self._taking_turn():
            selected = await self._open_round()
            return self._live.machine.number, selected

    async def close_round(self) -> RoundRecord:
        """In a stepped run. If a GPU is given up, the round closes without the updates it held."""
        self._expect_phase("open")
        try:
            async with self._taking_turn():
                return await self._close_round()
        except Exception:
            if not (self._loaded and self._loaded.machine.phase == "open"):
                raise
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
        if ledger := loaded.committer.ledger:
            machine.barred = ledger.exhausted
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
        if not (loaded := self._loaded) or not loaded.helm.pending or self._draining:
            return
        if loaded.machine.phase == "waiting" or self.offers_final_model:
            self._setbacks = Setbacks()
            await self.load()

    async def set_state(self, wish: Wish) -> None:
        """A paused run completes its open round; a stopped one abandons it."""
        if self._state == "finished":
            limit = "early_stop_rounds" if self.stopped_early else "rounds"
            limit = "privacy.epsilon" if self.is_out_of_budget else limit
            raise FedserveError(f"run {self.name} is finished; raise `{limit}` to continue it")
        try:
            async with self._taking_turn():
                await self._obey(wish)
        except DiskError:
            pass  # the wish stands, and the run is loaded with it
        except Exception as error:
            self._unsaved_wish = None
            raise FedserveError(self._error or str(error)) from error
        self._log.info("%s by the operator", "resumed" if wish == "running" else wish)
        self._changed.set()

    async def _obey(self, wish: Wish) -> None:
        self._unsaved_wish, self._setbacks = wish, Setbacks()
        if self._loaded is None or (self.over and wish != "stopped"):
            self._device.reconsider()
            await self.load()
        self._state = wish
        await self._save_wish()
        if wish == "stopped" and self._live.machine.phase == "open" and self.config.rounds != 0:
            self._live.machine.expel_all(RUN_STOPPED)
            await self._close_round()
        self._end_if_done()
