"""The two streaming calls. Both time out on lack of progress, never on total time."""

import asyncio
import time
from typing import Any

import grpc

from fedserve.config import Limits
from fedserve.errors import DeviceError, UpdateRefused
from fedserve.rounds.assignments import Lease, Update
from fedserve.server.budget import TransferBudget
from fedserve.server.gate import Gate, Site
from fedserve.server.ingest import Ingest, check_header
from fedserve.server.refusals import CallRefused, malformed, parse
from fedserve.server.turnstile import Turnstile
from fedserve.wire import federation_pb2 as pb
from fedserve.wire.chunks import bare_chunk

_CHECK_INLINE_BYTES = 64 << 20  # reading more would hold up polls


class Transfers:
    def __init__(self, gate: Gate, limits: Limits) -> None:
        self._gate, self._limits = gate, limits
        self._budget = TransferBudget(limits.in_flight_mb << 20)
        self._turnstile = Turnstile()

    def _progress_deadline(self) -> float:
        return asyncio.get_running_loop().time() + self._limits.stall_seconds

    async def download(self, message: bytes, context: Any) -> None:
        request = parse(pb.DownloadRequest, message)
        site = self._gate.admit(context, request.caller)
        run, (machine, aggregator) = site.run, site.run.live
        offer = aggregator.frozen if request.hash == aggregator.frozen.hash else aggregator.model
        assignment = machine.work_for(site.client_id)
        if request.hash != offer.hash or not (assignment or run.over):
            raise CallRefused(grpc.StatusCode.FAILED_PRECONDITION, "that model is not on offer")
        if assignment:
            assignment.working = True
        started = time.perf_counter()
        with self._budget.reserve(run.name, site.client_id, offer.nbytes):
            async with asyncio.timeout(None) as stall:
                for chunk in offer.messages():
                    # A slow reader must not keep one old model after another in memory.
                    if assignment and machine.work_for(site.client_id) is not assignment:
                        raise CallRefused(grpc.StatusCode.FAILED_PRECONDITION, "the round is over")
                    stall.reschedule(self._progress_deadline())
                    await context.write(chunk)
                    run.traffic.downloaded_bytes += len(chunk)
                    await self._turnstile.enter()
        seconds = run.transfer_seconds
        seconds["download"] = max(seconds["download"], time.perf_counter() - started)

    async def upload(self, _: object, context: Any) -> pb.Receipt:
        async with asyncio.timeout_at(self._progress_deadline()):
            first = await self._read(context)
        if first is grpc.aio.EOF or not (request := parse(pb.UploadRequest, first)).HasField(
            "header"
        ):
            raise malformed("an upload starts with a header")
        header = request.header
        site = self._gate.admit(context, header.caller)
        run, client, number = site.run, site.client_id, header.assignment.round
        machine, aggregator = run.live
        if machine.is_repeat(client, number, header.checksum):
            return pb.Receipt(accepted=True)
        lease = None
        try:
            machine.check_due(client, number, header.assignment.model_hash)
            check_header(header, aggregator.plan, self._limits.max_examples)
            with self._budget.reserve(run.name, client, header.payload_bytes):
                lease = machine.begin_upload(client)
                ingest = Ingest(aggregator, lease.slot, header)
                await self._receive(context, site, lease, ingest)
                machine.accept(lease, await self._checked(site, lease, ingest, header))
            return pb.Receipt(accepted=True)
        except UpdateRefused as refusal:
            run.traffic.refusals[refusal.code] += 1
            if refusal.code in ("late", "duplicate"):
                run.log.debug("%s: %s", client, refusal)
            elif machine.drop(client, number, "refused", refusal.reason):
                run.log.warning("round %d: refused %s: %s", number, client, refusal)
            return pb.Receipt(code=refusal.code, reason=refusal.reason)
        except DeviceError as error:
            raise run.report(error) from None
        finally:
            if lease:
                machine.abort_upload(lease)
            if client in machine.presence or lease:
                machine.presence.seen(client, time.monotonic())
            run.changed.set()

    async def _read(self, context: Any) -> Any:
        message = await context.read()
        await self._turnstile.enter()
        return message

    async def _receive(self, context: Any, site: Site, lease: Lease, ingest: Ingest) -> None:
        async with asyncio.timeout_at(self._progress_deadline()) as stall:
            while (message := await self._read(context)) is not grpc.aio.EOF:
                _check_lease(lease)
                started = time.perf_counter()
                if (chunk := bare_chunk(message)) is None:
                    request = parse(pb.UploadRequest, message)
                    if not request.HasField("chunk"):
                        raise malformed("only chunks may follow an upload's header")
                    chunk = memoryview(request.chunk)
                if not chunk:
                    continue
                ingest.add(chunk)
                stall.reschedule(self._progress_deadline())
                site.run.traffic.uploaded_bytes += len(chunk)
                site.run.transfer_seconds["ingest"] += time.perf_counter() - started

    async def _checked(
        self, site: Site, lease: Lease, ingest: Ingest, header: pb.UploadHeader
    ) -> Update:
        _check_lease(lease)
        if damage := ingest.damage():
            raise CallRefused(grpc.StatusCode.DATA_LOSS, damage)
        started = time.perf_counter()
        if ingest.received <= _CHECK_INLINE_BYTES:
            integers = ingest.checked_integers()
        else:
            try:
                integers = await asyncio.to_thread(ingest.checked_integers)
            finally:
                _check_lease(lease)  # else the verdict may be on someone else's values
        site.run.transfer_seconds["ingest"] += time.perf_counter() - started
        return Update(header.num_examples, header.checksum, integers, site.enrolled_examples)


def _check_lease(lease: Lease) -> None:
    if lease.valid:
        return
    if lease.assignment.lease:
        raise CallRefused(grpc.StatusCode.ABORTED, "a newer upload took this one's place")
    raise UpdateRefused(f"round {lease.assignment.round} closed during the upload", "late")
