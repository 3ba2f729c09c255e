"""The streaming calls. They time out on lack of progress, never on total time."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import grpc

from fedserve.config import Limits
from fedserve.runs.pacing import LoopPacer
from fedserve.server.rpc.authentication import Authenticator
from fedserve.server.rpc.budget import Share, TransferBudget
from fedserve.server.rpc.refusals import malformed, parse
from fedserve.wire import federation_pb2 as pb
from fedserve.wire.chunks import MAX_CHUNK_BYTES, bare_chunk
from fedserve.wire.options import LEAST_AHEAD_BYTES, STREAM_WINDOW_BYTES

_QUIET_SECONDS = 0.5  # a slow sender hears this often that its link is alive


class Transfers:
    def __init__(self, authenticator: Authenticator, limits: Limits) -> None:
        self._admit, self._limits = authenticator.admit, limits
        self._budget = TransferBudget(limits.in_flight_mb << 20)
        self._pacer = LoopPacer()

    def _note_progress(self, stall: asyncio.Timeout) -> None:
        due = asyncio.get_running_loop().time() + self._limits.stall_seconds
        if (stall.when() or 0) < due:  # with some slack, so that few chunks need a new timer
            stall.reschedule(due + self._limits.stall_seconds / 50)

    async def download(self, message: bytes, context: Any) -> None:
        request = parse(pb.DownloadRequest, message)
        site = self._admit(context, request.caller)
        nbytes, messages = site.run.download(site.client_id, request)
        # A correction is read for each site; all else is shared, and held a chunk at a time.
        held = nbytes if request.correction else min(nbytes, MAX_CHUNK_BYTES)
        with self._budget.reserve(site.run.name, site.client_id, held) as share:
            async with asyncio.timeout(None) as stall, aclosing(messages):
                await self._pacer.step(len(self._budget))
                async for chunk in messages:
                    self._note_progress(stall)
                    with share:
                        await context.write(chunk)
                    await self._pacer.step(len(self._budget))

    async def upload(self, _: object, context: Any) -> pb.Receipt:
        return await self._take_upload(context, acknowledges=False)

    async def send(self, _: object, context: Any) -> None:
        receipt = await self._take_upload(context, acknowledges=True)
        await context.write(pb.SendResponse(receipt=receipt))

    async def _take_upload(self, context: Any, acknowledges: bool) -> pb.Receipt:
        async with asyncio.timeout(None) as stall:
            self._note_progress(stall)
            first = await context.read()
            await self._pacer.step(len(self._budget))
            if first is grpc.aio.EOF or not (request := parse(pb.UploadRequest, first)).HasField(
                "header"
            ):
                raise malformed("an upload starts with a header")
            header = request.header
            if header.resume and not acknowledges:
                raise malformed("only Send can resume an upload")
            site = self._admit(context, header.caller)
            run, client = site.run, site.client_id
            self._note_progress(stall)
            ahead = LEAST_AHEAD_BYTES if acknowledges else STREAM_WINDOW_BYTES
            with self._budget.reserve(run.name, client, min(header.payload_bytes, ahead)) as share:

                def chunks(start: int) -> AsyncGenerator[memoryview, None]:
                    news = _Acknowledger(context, header, start) if acknowledges else None
                    return self._chunks(context, stall, share, news)

                receipt = await run.upload(client, site.enrolled_examples, header, chunks)
        return pb.Receipt(accepted=not receipt.code, code=receipt.code, reason=receipt.reason)

    async def _chunks(
        self, context: Any, stall: asyncio.Timeout, share: Share, news: "_Acknowledger | None"
    ) -> AsyncGenerator[memoryview, None]:
        while not (news and news.is_complete):  # which spares waiting for the stream's end
            if news and news.is_due():
                await news.tell()
            with share:
                message = await self._pacer.paced(context.read(), len(self._budget))
            if message is grpc.aio.EOF:
                break
            if chunk := _chunk_in(message):
                yield chunk
                self._note_progress(stall)
                if news:
                    news.received += len(chunk)
        stall.reschedule(None)  # the rest is the server's own work


def _chunk_in(message: bytes) -> memoryview:
    if (chunk := bare_chunk(message)) is not None:
        return chunk
    if not (request := parse(pb.UploadRequest, message)).HasField("chunk"):
        raise malformed("only chunks may follow an upload's header")
    return memoryview(request.chunk)


class _Acknowledger:
    """Speaks no more often than the sender needs, as each message costs as much as a chunk."""

    def __init__(self, context: Any, header: pb.UploadHeader, start: int) -> None:
        self._context, self._total, self._is_awaited = context, header.payload_bytes, header.resume
        self.received = self._told = start
        self._told_at = time.monotonic()

    @property
    def is_complete(self) -> bool:
        return self.received == self._total

    def is_due(self) -> bool:
        may_be_held_up = self._total - self._told > LEAST_AHEAD_BYTES
        return (
            self._is_awaited
            or (may_be_held_up and self.received - self._told >= LEAST_AHEAD_BYTES // 2)
            or (self._told < self.received and time.monotonic() - self._told_at > _QUIET_SECONDS)
        )

    async def tell(self) -> None:
        self._told, self._told_at, self._is_awaited = self.received, time.monotonic(), False
        await self._context.write(pb.SendResponse(received=self.received))
