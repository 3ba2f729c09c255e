"""What sites and operators can ask of a run. Nothing else reaches its machine or wakes its loop."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from fedserve.errors import DeviceError, NotOnOffer, StateError, UpdateRefused
from fedserve.history import ClientStatus
from fedserve.rounds.assignments import Receipt
from fedserve.runs import spending
from fedserve.runs.errors import Busy, RunUnavailable
from fedserve.runs.lifecycle import Lifecycle
from fedserve.runs.loading import Loaded
from fedserve.runs.snapshot import MAX_LISTED, OpenRoundStatus, RunStatus
from fedserve.runs.upload import begin_upload, check_header
from fedserve.site_metrics import Evaluation
from fedserve.store.best import best_of
from fedserve.wire import federation_pb2 as pb
from fedserve.wire.chunks import CHUNK_BYTES, MAX_CHUNK_BYTES, after, as_bytes, frame
from fedserve.wire.options import MAX_POLL_SECONDS

_jitter = random.Random()  # not the global generator, which a task may have seeded

News = TypeVar("News", pb.DescribeResponse, pb.PollResponse)
Chunks = Callable[[int], AsyncGenerator[memoryview, None]]
"""An upload's payload, from this byte on."""


@dataclass
class Traffic:
    """Totals since the server started."""

    uploaded_bytes: int = 0
    downloaded_bytes: int = 0
    refusals: Counter[str] = field(default_factory=Counter)


class Run(Lifecycle):
    """An answer is on disk before its sender hears back, so that a restart cannot undo it."""

    @cached_property
    def traffic(self) -> Traffic:
        return Traffic()

    def describe(self, client: str) -> pb.DescribeResponse:
        description = pb.DescribeResponse(caller=pb.Caller(run=self.name, client_id=client))
        description.MergeFromString(self._live.committer.description)
        self._expected.heard(client, time.monotonic())
        self._attendance.heard(client)
        return self._with_privacy(description, client)

    def _with_privacy(self, news: News, client: str) -> News:
        if ledger := self._live.committer.ledger:
            news.privacy.CopyFrom(spending.for_site(ledger, client))
        return news

    async def poll(self, client: str, evaluates: bool = False) -> pb.PollResponse:
        """Makes the client eligible, and waits a few seconds for news."""
        if self._draining:
            raise RunUnavailable("the server is shutting down")
        await self._loading()
        loaded, limits, now = self._live, self._server.limits, time.monotonic()
        machine, presence = loaded.machine, loaded.machine.presence
        if client not in presence:
            presence.expire(now)
            if len(presence) >= limits.max_clients and not machine.work_for(client):
                raise Busy(f"the run has its limit of {limits.max_clients} clients", 10_000)
            self._changed.set()
        presence.seen(client, now)
        self._expected.heard(client, now)
        self._attendance.heard(client)
        if not (self.offers_final_model or machine.work_for(client)):
            # Clients that came together must not all come back together, again and again.
            seconds = min(MAX_POLL_SECONDS, limits.idle_seconds / 3) * _jitter.uniform(0.6, 1)
            try:
                await self._polls.wait(client, seconds)
            except asyncio.CancelledError:  # its connection broke: do not select it now
                if client not in self._polls:
                    presence.forget(client)
                raise
        await self._loading()
        if self._loaded is not loaded:
            return pb.PollResponse()
        if machine.phase == "open" and machine.work_for(client):
            await self._saved(loaded)  # else a crash could take back work that has begun
        return self._with_privacy(self._news(client, evaluates), client)

    def _news(self, client: str, evaluates: bool) -> pb.PollResponse:
        machine, committer = self._live.machine, self._live.committer
        if self.offers_final_model:
            self._expected.heard(client, time.monotonic(), busy=evaluates)
            return pb.PollResponse(finished=pb.Finished(model_hash=committer.model.hash))
        if held := machine.work_for(client):
            self._expected.heard(client, time.monotonic(), busy=True)
            self._attendance.began_work(client)
            return pb.PollResponse(
                assignment=pb.Assignment(round=held.round, model_hash=held.model_hash),
                config_json=machine.training,
                has_correction=self.config.scaffold,
            )
        if self.state == "stalled":  # the cause names other sites, so it is the operator's to read
            raise RunUnavailable(f"run {self.name} has stalled: its last rounds changed nothing")
        return pb.PollResponse()

    def download(
        self, client: str, request: pb.DownloadRequest
    ) -> tuple[int, AsyncGenerator[bytes, None]]:
        """The payload's size, and its messages."""
        loaded = self._live
        if request.correction:
            nbytes = 4 * loaded.committer.setup.layout.parameter_count
            return nbytes, self._correction(loaded, client, request.offset)
        frozen, model = loaded.committer.frozen, loaded.committer.model
        if request.hash not in (frozen.hash, model.hash) or not (
            self.offers_final_model or loaded.machine.work_for(client)
        ):
            raise NotOnOffer("that model is not on offer")
        if request.hash == frozen.hash:
            parts = frozen.parts
        elif request.since:
            parts = model.since(request.since)
        else:
            parts = model.wide if request.wide else model.parts
        chunk_bytes = MAX_CHUNK_BYTES if request.large_chunks else CHUNK_BYTES
        messages = self._messages(loaded, client, frame(after(parts, request.offset), chunk_bytes))
        return sum(map(len, parts)), messages

    async def _correction(
        self, loaded: Loaded, client: str, offset: int
    ) -> AsyncGenerator[bytes, None]:
        """It is read only once the first message is wanted, so as to count against the budget."""
        try:
            async with self._turn:
                is_due = self._loaded is loaded and loaded.machine.work_for(client)
                if not (is_due and self.config.scaffold):
                    raise NotOnOffer("no correction is on offer")
                vector = await self._worker.do(lambda: loaded.committer.correction(client))
        except StateError as error:
            await asyncio.shield(self._report_fault(loaded, error))
            raise self._unavailable() from None
        for message in frame([as_bytes(vector)[offset:]]):
            yield message
            self.traffic.downloaded_bytes += len(message)

    async def report(self, client: str, model_hash: str, evaluation: Evaluation) -> None:
        """Of the open round's model, or of the final one. Any other is ignored."""
        await self._loading()
        loaded = self._live
        self._attendance.heard(client)
        if not self.offers_final_model:
            loaded.machine.note_evaluation(client, model_hash, evaluation)
            await self._saved(loaded)
        elif model_hash == loaded.committer.model.hash:
            await asyncio.shield(self._report_final(loaded, client, evaluation))

    async def _report_final(self, loaded: Loaded, client: str, evaluation: Evaluation) -> None:
        """Two turns, so that sites which report together share one write."""
        with suppress(Exception):
            async with self._taking_turn():
                if self._loaded is loaded:
                    final = await self._evaluation()
                    final.add(client, evaluation, self._server.limits.max_clients)
            async with self._taking_turn():
                if self._loaded is loaded:
                    await self._save_evaluation()
        if self._loaded is not loaded:
            raise self._unavailable()

    def note_turned_away(self, client: str, reason: str) -> None:
        self._attendance.heard(client, "turned-away", reason)

    async def _messages(
        self, loaded: Loaded, client: str, messages: Iterable[bytes]
    ) -> AsyncGenerator[bytes, None]:
        started = time.perf_counter()
        if assignment := loaded.machine.work_for(client):
            assignment.working = True
        for message in messages:
            # A slow reader must not keep one old model after another in memory.
            if assignment and loaded.machine.work_for(client) is not assignment:
                raise NotOnOffer("the round is over")
            yield message
            self.traffic.downloaded_bytes += len(message)
            if self.offers_final_model:
                self._expected.renew(client, time.monotonic())
        seconds = self._transfer_seconds
        seconds["download"] = max(seconds["download"], time.perf_counter() - started)

    async def upload(
        self,
        client: str,
        enrolled_examples: int | None,
        header: pb.UploadHeader,
        chunks: Chunks,
    ) -> Receipt:
        """No chunk is read until the header has passed its checks."""
        await self._loading()
        loaded, number = self._live, header.assignment.round
        self._attendance.ended_work(client)
        receipt = loaded.machine.earlier_receipt(client, number, header.checksum)
        if receipt is None:
            receipt = Receipt(number, header.checksum)
            try:
                await self._receive(loaded, client, enrolled_examples, header, chunks)
            except UpdateRefused as refusal:
                receipt = self._refuse(loaded, client, receipt, refusal)
            except DeviceError as error:
                await asyncio.shield(self._report_fault(loaded, error))
                raise self._unavailable() from None
            finally:
                self._changed.set()
        if receipt.code not in ("", "late", "duplicate"):
            await self._saved(loaded)
        return receipt

    async def _receive(
        self,
        loaded: Loaded,
        client: str,
        enrolled_examples: int | None,
        header: pb.UploadHeader,
        chunks: Chunks,
    ) -> None:
        machine, committer = loaded.machine, loaded.committer
        machine.check_due(client, header.assignment.round, header.assignment.model_hash)
        check_header(header, committer.setup, self._server.limits.max_examples)
        lease, upload = begin_upload(machine, committer, client, header)
        try:
            async with aclosing(chunks(upload.received)) as payload:
                async for chunk in payload:
                    upload.add(lease, chunk)
                    self.traffic.uploaded_bytes += len(chunk)
            machine.accept(lease, upload.checked(lease, enrolled_examples))
            if upload.has_rival:
                machine.note_twin(client)
        finally:
            machine.suspend_upload(lease)
            self._transfer_seconds["ingest"] += upload.take_seconds()
            if self._admits(client):
                machine.presence.seen(client, time.monotonic())

    def _refuse(
        self, loaded: Loaded, client: str, receipt: Receipt, refusal: UpdateRefused
    ) -> Receipt:
        receipt = receipt._replace(code=refusal.code, reason=refusal.reason)
        self.traffic.refusals[refusal.code] += 1
        if refusal.code in ("late", "duplicate"):
            if self._loaded is not loaded:  # it is not late: the round will ask for it again
                raise self._unavailable()
            self._log.debug("%s: %s", client, refusal)
            if loaded.machine.has_accepted(client, receipt.round):
                loaded.machine.note_twin(client)
        elif loaded.machine.refuse(client, receipt):
            self._log.warning("round %d: refused %s: %s", receipt.round, client, refusal)
        return receipt

    async def decline(self, client: str, number: int, reason: str, misfit: bool) -> None:
        """A client whose model is a `misfit` for the layout is recorded as refused."""
        await self._loading()
        loaded = self._live
        self._attendance.heard(client)
        if loaded.machine.drop(client, number, "refused" if misfit else "declined", reason):
            loaded.machine.presence.seen(client, time.monotonic())
            self._changed.set()
            if misfit:
                self.traffic.refusals["layout"] += 1
                self._log.warning("round %d: refused %s: %s", number, client, reason)
        await self._saved(loaded)

    async def leave(self, client: str, status: ClientStatus, reason: str, kept_round: int) -> bool:
        """False, with nothing changed, if a restart has lost the update that the client keeps."""
        await self._loading()
        loaded = self._live
        machine = loaded.machine
        if held := machine.work_for(client):
            if held.round == kept_round:
                return False
            machine.drop(client, held.round, status, reason or "the client left")
        machine.note_departure(client)
        machine.presence.forget(client)
        self._expected.forget(client)
        self._attendance.heard(client, "left", reason or None)
        self._changed.set()
        await self._saved(loaded)
        return True

    @property
    def longest_farewell(self) -> float:
        """For how many seconds after its last call a site may be expected."""
        return self._expected.longest_wait

    def expects_sites(self) -> bool:
        """Whether the run is over, and a site may still come for the final model."""
        return self.over and self._expected.any(time.monotonic())

    def expected_sites(self) -> list[str]:
        return self._expected.names(time.monotonic())

    def snapshot(self, with_sites: bool = True) -> RunStatus:
        config, recent, last = self.config, self._recent, self._recent.last_round
        status = RunStatus(
            name=self.name,
            state=self.state,
            error=self.error,
            task=config.task,
            rule=last.rule if last else config.rule,
            rounds=config.rounds,
            clients_per_round=config.clients_per_round,
            min_clients=config.min_clients,
            committed=None,
            connected=0,
            open_round=None,
            last_round=last,
            validation_score=recent.validation_score,
            estimated_attackers=recent.estimated_attackers,
            alert=recent.alert,
            backdoors=recent.backdoors(),
            clients=recent.of_most_concern,
            client_count=len(recent.clients),
            metrics=[recent.metrics[name] for name in sorted(recent.metrics)],
        )
        if with_sites:
            present = self._loaded.machine if self._loaded else None
            status.sites = self._attendance.sites(present, self._hosting.enrolled(), recent.clients)
        if self._loaded:
            machine, committer, now = self._loaded.machine, self._loaded.committer, time.monotonic()
            status.rule, status.min_clients = committer.setup.rule_name, committer.setup.quorum
            status.committed, status.best = committer.version, best_of(committer.scores, config)
            status.connected = machine.connected(now, self._attendance.is_silent)
            status.stopped_early = self.stopped_early
            status.pending_changes = self._loaded.helm.pending
            if ledger := committer.ledger:
                status.privacy = spending.for_operator(ledger, self.is_out_of_budget)
                for site in status.sites:
                    site.epsilon = ledger.epsilon(ledger.of(site.name))
            if machine.phase != "waiting":
                awaited = machine.awaited()
                status.open_round = OpenRoundStatus(
                    machine.number,
                    "collecting" if machine.phase == "open" else "aggregating",
                    machine.seconds_left(now),
                    awaited[:MAX_LISTED],
                    len(awaited),
                )
        return status
