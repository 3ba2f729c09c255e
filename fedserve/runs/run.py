"""What sites and operators can ask of a run. Nothing else reaches its machine or wakes its loop."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from fedserve.errors import DeviceError, NotOnOffer, UpdateRefused
from fedserve.history import ClientStatus
from fedserve.rounds.assignments import Receipt
from fedserve.runs.download import Downloadable
from fedserve.runs.errors import Busy, RunUnavailable
from fedserve.runs.lifecycle import Lifecycle, Loaded
from fedserve.runs.snapshot import MAX_LISTED, OpenRoundStatus, RunStatus
from fedserve.runs.upload import Upload, check_header
from fedserve.wire import federation_pb2 as pb
from fedserve.wire.options import MAX_POLL_SECONDS

_jitter = random.Random()  # not the global generator, which a task may have seeded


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
        return description

    async def poll(self, client: str) -> pb.PollResponse:
        """Makes the client eligible, and waits a few seconds for news."""
        if self._draining:
            raise RunUnavailable("the server is shutting down")
        loaded, limits, now = self._live, self._server.limits, time.monotonic()
        machine, presence = loaded.machine, loaded.machine.presence
        if client not in presence:
            presence.expire(now)
            if len(presence) >= limits.max_clients and not machine.work_for(client):
                raise Busy(f"the run has its limit of {limits.max_clients} clients", 10_000)
            self._changed.set()
        presence.seen(client, now)
        self._expected.heard(client, now)
        if not (self.over or machine.work_for(client)):
            # Clients that came together must not all come back together, again and again.
            seconds = min(MAX_POLL_SECONDS, limits.idle_seconds / 3) * _jitter.uniform(0.6, 1)
            try:
                await self._polls.wait(client, seconds)
            except asyncio.CancelledError:  # its connection broke: do not select it now
                if client not in self._polls:
                    presence.forget(client)
                raise
        if machine.phase == "open" and machine.work_for(client):
            await self._saved(loaded)  # else a crash could take back work that has begun
        return self._news(client)

    def _news(self, client: str) -> pb.PollResponse:
        if self.over:
            self._expected.heard(client, time.monotonic())
            return pb.PollResponse(finished=pb.Finished(model_hash=self._live.committer.model.hash))
        if held := self._live.machine.work_for(client):
            self._expected.heard(client, time.monotonic(), busy=True)
            assignment = pb.Assignment(round=held.round, model_hash=held.model_hash)
            return pb.PollResponse(assignment=assignment)
        if self.state == "stalled":  # the cause names other sites, so it is the operator's to read
            raise RunUnavailable(f"run {self.name} has stalled: its last rounds changed nothing")
        return pb.PollResponse()

    def download(self, client: str, hash_: str) -> tuple[int, Iterator[bytes]]:
        """The payload's size, and its messages."""
        loaded = self._live
        frozen, model = loaded.committer.frozen, loaded.committer.model
        payload = frozen if hash_ == frozen.hash else model
        if hash_ != payload.hash or not (self.over or loaded.machine.work_for(client)):
            raise NotOnOffer("that model is not on offer")
        return payload.nbytes, self._messages(loaded, client, payload)

    def _messages(self, loaded: Loaded, client: str, payload: Downloadable) -> Iterator[bytes]:
        started = time.perf_counter()
        if assignment := loaded.machine.work_for(client):
            assignment.working = True
        for message in payload.messages():
            # A slow reader must not keep one old model after another in memory.
            if assignment and loaded.machine.work_for(client) is not assignment:
                raise NotOnOffer("the round is over")
            yield message
            self.traffic.downloaded_bytes += len(message)
            if self.over:
                self._expected.heard(client, time.monotonic())
        seconds = self._transfer_seconds
        seconds["download"] = max(seconds["download"], time.perf_counter() - started)

    async def upload(
        self,
        client: str,
        enrolled_examples: int | None,
        header: pb.UploadHeader,
        chunks: AsyncIterator[memoryview],
    ) -> Receipt:
        """No chunk is read until the header has passed its checks."""
        loaded, number = self._live, header.assignment.round
        receipt = loaded.machine.earlier_receipt(client, number, header.checksum)
        if receipt is None:
            receipt = Receipt(number, header.checksum)
            try:
                await self._receive(loaded, client, enrolled_examples, header, chunks)
            except UpdateRefused as refusal:
                receipt = self._refuse(loaded, client, receipt, refusal)
            except DeviceError as error:
                self._fault = error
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
        chunks: AsyncIterator[memoryview],
    ) -> None:
        machine, committer = loaded.machine, loaded.committer
        machine.check_due(client, header.assignment.round, header.assignment.model_hash)
        check_header(header, committer.setup, self._server.limits.max_examples)
        lease = machine.begin_upload(client)
        upload = Upload(committer, lease, header)
        try:
            async for chunk in chunks:
                upload.add(chunk)
                self.traffic.uploaded_bytes += len(chunk)
            machine.accept(lease, await upload.checked(enrolled_examples))
        finally:
            machine.abort_upload(lease)
            self._transfer_seconds["ingest"] += upload.seconds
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
        elif loaded.machine.refuse(client, receipt):
            self._log.warning("round %d: refused %s: %s", receipt.round, client, refusal)
        return receipt

    async def decline(self, client: str, number: int, reason: str, misfit: bool) -> None:
        """A client whose model is a `misfit` for the layout is recorded as refused."""
        loaded = self._live
        if loaded.machine.drop(client, number, "refused" if misfit else "declined", reason):
            loaded.machine.presence.seen(client, time.monotonic())
            self._changed.set()
            if misfit:
                self.traffic.refusals["layout"] += 1
                self._log.warning("round %d: refused %s: %s", number, client, reason)
        await self._saved(loaded)

    async def leave(self, client: str, status: ClientStatus, reason: str, kept_round: int) -> bool:
        """False, with nothing changed, if a restart has lost the update that the client keeps."""
        loaded = self._live
        machine = loaded.machine
        if held := machine.work_for(client):
            if held.round == kept_round:
                return False
            machine.drop(client, held.round, status, reason)
        machine.note_departure(client)
        machine.presence.forget(client)
        self._expected.forget(client)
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

    def snapshot(self) -> RunStatus:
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
            clients=recent.of_most_concern(MAX_LISTED),
            client_count=len(recent.clients),
        )
        if self._loaded:
            machine, committer, now = self._loaded.machine, self._loaded.committer, time.monotonic()
            status.rule, status.min_clients = committer.setup.rule_name, committer.setup.quorum
            status.committed, status.connected = committer.version, machine.connected(now)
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
