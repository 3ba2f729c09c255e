"""The two streaming calls. Both time out on lack of progress, never on total time."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import grpc

from fedserve.config import Limits
from fedserve.runs.pacing import LoopPacer
from fedserve.server.rpc.authentication import Authenticator
from fedserve.server.rpc.budget import TransferBudget
from fedserve.server.rpc.refusals import malformed, parse
from fedserve.wire import federation_pb2 as pb
from fedserve.wire.chunks import bare_chunk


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
        nbytes, messages = site.run.download(
            site.client_id, None if request.correction else request.hash
        )
        with self._budget.reserve(site.run.name, site.client_id, nbytes):
            async with asyncio.timeout(None) as stall, aclosing(messages):
                async for chunk in messages:
                    self._note_progress(stall)
                    await context.write(chunk)
                    await self._pacer.step()

    async def upload(self, _: object, context: Any) -> pb.Receipt:
        async with asyncio.timeout(None) as stall:
            self._note_progress(stall)
            first = await self._read(context)
            if first is grpc.aio.EOF or not (request := parse(pb.UploadRequest, first)).HasField(
                "header"
            ):
                raise malformed("an upload starts with a header")
            header = request.header
            site = self._admit(context, header.caller)
            run, client = site.run, site.client_id
            self._note_progress(stall)
            with self._budget.reserve(run.name, client, header.payload_bytes):
                async with aclosing(self._chunks(context, stall)) as chunks:
                    receipt = await run.upload(client, site.enrolled_examples, header, chunks)
        return pb.Receipt(accepted=not receipt.code, code=receipt.code, reason=receipt.reason)

    async def _read(self, context: Any) -> Any:
        message = await context.read()
        await self._pacer.step()
        return message

    async def _chunks(
        self, context: Any, stall: asyncio.Timeout
    ) -> AsyncGenerator[memoryview, None]:
        while (message := await self._read(context)) is not grpc.aio.EOF:
            if (chunk := bare_chunk(message)) is None:
                request = parse(pb.UploadRequest, message)
                if not request.HasField("chunk"):
                    raise malformed("only chunks may follow an upload's header")
                chunk = memoryview(request.chunk)
            if chunk:
                yield chunk
                self._note_progress(stall)
        stall.reschedule(None)  # the rest is the server's own work
