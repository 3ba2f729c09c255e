"""The floor: grpc.aio moves a round's bytes in protobuf messages, and does nothing with them.

It has fedserve's channel options, chunk size and allocator settings.
"""

import asyncio
from contextlib import ExitStack, closing
from multiprocessing.connection import Connection as Pipe
from typing import Any

import grpc
import numpy as np

from bench.rounds.contender import Contender, Job, hold
from bench.rounds.processes import Helper, free_address, wait_until_listening
from bench.rounds.workload import Workload, initial_block, update_block
from fedserve.server.allocator import keep_freed_memory
from fedserve.wire import federation_pb2 as pb
from fedserve.wire import federation_pb2_grpc as services
from fedserve.wire.chunks import CHUNK_BYTES, as_bytes
from fedserve.wire.options import CLIENT_OPTIONS, LEAST_AHEAD_BYTES, SERVER_OPTIONS


def _messages(kind: Any, block: Any, d: int) -> list[Any]:
    payload = as_bytes(np.resize(block, d))
    starts = range(0, len(payload), CHUNK_BYTES)
    return [kind(chunk=bytes(payload[start : start + CHUNK_BYTES])) for start in starts]


class _Service(services.FederationServicer):
    def __init__(self, d: int) -> None:
        self._model, self._nbytes = _messages(pb.DownloadResponse, initial_block(), d), 4 * d

    async def Download(self, request: Any, context: Any) -> None:
        for message in self._model:
            await context.write(message)

    async def Upload(self, requests: Any, context: Any) -> pb.Receipt:
        received = 0
        while (request := await context.read()) is not grpc.aio.EOF:
            received += len(request.chunk)
        return pb.Receipt(accepted=received == self._nbytes)


def serve(_: Pipe, address: str, d: int, is_near: bool) -> None:
    options = dict(SERVER_OPTIONS)
    if is_near:  # as fedserve's clients pace themselves; a larger window would only slow it
        options["grpc.http2.lookahead_bytes"] = LEAST_AHEAD_BYTES

    async def main() -> None:
        server = grpc.aio.server(options=[*options.items()])
        services.add_FederationServicer_to_server(_Service(d), server)
        server.add_insecure_port(address)
        await server.start()
        await server.wait_for_termination()

    keep_freed_memory()
    asyncio.run(main())


def transfer(pipe: Pipe, address: str, site: int, d: int) -> None:
    update, model = _messages(pb.UploadRequest, update_block(site), d), np.empty(d, np.float32)
    options = [*CLIENT_OPTIONS, ("grpc.enable_http_proxy", 0)]
    stub, target = services.FederationStub(grpc.insecure_channel(address, options)), as_bytes(model)
    while True:
        filled = 0
        for message in stub.Download(pb.DownloadRequest()):
            chunk = message.chunk
            target[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
        hold(pipe, [model])
        if filled != model.nbytes or not stub.Upload(iter(update)).accepted:
            raise RuntimeError("bare gRPC lost bytes")


class BareGrpc(Contender):
    name, role = "bare gRPC", "floor"

    def start_server(self, stack: ExitStack, workload: Workload) -> int:
        self.address = free_address()
        server = stack.enter_context(
            closing(Helper(serve, self.address, workload.d, not workload.link))
        )
        wait_until_listening(self.address, server.failure)
        return server.pid

    def clients(self) -> list[Job]:
        return [
            (transfer, self.address_for(site), site, self.workload.d)
            for site in range(self.workload.n)
        ]

    def step(self) -> Any:
        return 0
