"""Thousands of clients, each on its own connection, and an operator who keeps asking for status.

One process speaks for all of them with grpc.aio, because a thread for each would use up the cores.
"""

import asyncio
import gc
import resource
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from itertools import chain
from multiprocessing.connection import Connection as Pipe
from pathlib import Path
from typing import Any, TypeVar

import grpc
import numpy as np
import xxhash

from bench.harness import WrongResult
from bench.rounds.contender import Job, hold, take_turns
from bench.rounds.ours import Fedserve, site_name
from bench.rounds.processes import Helper
from bench.rounds.workload import Workload, update_block
from fedserve.cli.place import connect
from fedserve.errors import ConfigError
from fedserve.wire import federation_pb2 as pb
from fedserve.wire.chunks import as_bytes, bare_chunk, frame
from fedserve.wire.options import CLIENT_OPTIONS, RETRY_AFTER_KEY, SERVICE

T = TypeVar("T")

_JOINING_AT_ONCE = 100
_STATUS_PAUSE_SECONDS = 0.05


async def _patiently(call: Callable[[], Awaitable[T]]) -> T:
    """Waits whenever the server asks for it, as `fedserve.Client` does."""
    while True:
        try:
            return await call()
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise
            await asyncio.sleep(int(error.trailing_metadata()[RETRY_AFTER_KEY]) / 1000)


class _Member:
    def __init__(self, address: str, site: int) -> None:
        options = [*CLIENT_OPTIONS, ("grpc.enable_http_proxy", 0)]
        self._channel = grpc.aio.insecure_channel(address, options)
        self._caller = pb.Caller(client_id=site_name(site))

    def _call(self, kind: str, name: str, request: Any) -> Any:
        return getattr(self._channel, kind)(f"/{SERVICE}/{name}")(request)

    async def join(self) -> None:
        request = pb.DescribeRequest(caller=self._caller).SerializeToString()
        reply = await self._call("unary_unary", "Describe", request)
        self._layout_hash = pb.DescribeResponse.FromString(reply).layout_hash

    async def assignment(self) -> pb.Assignment:
        request = pb.PollRequest(caller=self._caller).SerializeToString()
        while True:
            news = pb.PollResponse.FromString(await self._call("unary_unary", "Poll", request))
            if news.HasField("assignment"):
                return news.assignment

    async def download(self, hash_: str) -> list[Any]:
        request = pb.DownloadRequest(caller=self._caller, hash=hash_).SerializeToString()
        chunks, digest = [], xxhash.xxh3_128()
        async for message in self._call("unary_stream", "Download", request):
            chunks.append(bare_chunk(message) or b"")
            digest.update(chunks[-1])
        if digest.hexdigest() != hash_:
            raise WrongResult("a download does not match its hash")
        return chunks

    async def upload(self, assignment: pb.Assignment, payload: memoryview) -> None:
        header = pb.UploadHeader(
            caller=self._caller,
            assignment=assignment,
            layout_hash=self._layout_hash,
            num_examples=1,
            payload_bytes=len(payload),
            checksum=xxhash.xxh3_64_intdigest(payload),
        )
        messages = chain([pb.UploadRequest(header=header).SerializeToString()], frame([payload]))
        receipt = pb.Receipt.FromString(await self._call("stream_unary", "Upload", messages))
        if not receipt.accepted:
            raise WrongResult(f"an update was refused: {receipt.reason}")


class _Crowd:
    def __init__(self, pipe: Pipe, workload: Workload) -> None:
        self._pipe, self._workload = pipe, workload
        self._updates = [np.resize(update_block(row), workload.d) for row in range(workload.n)]
        self._holding: asyncio.Queue[asyncio.Future[int]] = asyncio.Queue()
        self._model: list[Any] = []

    async def run(self, address: str, connected: int) -> None:
        async with asyncio.TaskGroup() as tasks:
            for first in range(0, connected, _JOINING_AT_ONCE):
                sites = range(first, min(first + _JOINING_AT_ONCE, connected))
                members = [_Member(address, site) for site in sites]
                await asyncio.gather(*(member.join() for member in members))
                for member in members:
                    tasks.create_task(self._take_part(member))
            gc.freeze()  # the crowd's own pauses are no part of the measurement
            while True:
                holders = [await self._holding.get() for _ in range(self._workload.n)]
                model = np.frombuffer(b"".join(self._model), np.float32)
                await asyncio.to_thread(hold, self._pipe, [model])
                # Whoever is selected, a round gets the same updates.
                for row, holder in enumerate(holders):
                    holder.set_result(row)

    async def _take_part(self, member: _Member) -> None:
        while True:
            assignment = await member.assignment()
            self._model = await _patiently(partial(member.download, assignment.model_hash))
            self._holding.put_nowait(row := asyncio.get_running_loop().create_future())
            update = as_bytes(self._updates[await row])
            await _patiently(partial(member.upload, assignment, update))


def gather(pipe: Pipe, address: str, workload: Workload, connected: int) -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    asyncio.run(_Crowd(pipe, workload).run(address, connected))


def ask_for_status(pipe: Pipe, state_dir: Path) -> None:
    """Until told to stop; then sends each answer's delay, and the fewest clients it showed."""
    delays: list[float] = []
    counts = []
    with connect(state_dir, None, None) as operator:
        operator.status()
        pipe.send(None)
        while not delays or not pipe.poll(_STATUS_PAUSE_SECONDS):
            start = time.perf_counter()
            status = operator.status()
            delays.append(time.perf_counter() - start)
            counts.append(status["runs"][0]["connected"])
    pipe.send((delays, min(counts)))


class Crowd(Fedserve):
    warm_up_rounds = 1

    def __init__(self, workload: Workload, folder: Path, connected: int) -> None:
        if connected + 100 > resource.getrlimit(resource.RLIMIT_NOFILE)[1]:
            raise ConfigError(
                f"{connected:,} clients need a higher limit on open files (ulimit -Hn)"
            )
        super().__init__(workload, folder)
        self.connected = connected

    def clients(self) -> list[Job]:
        return [(gather, self.server.address, self.workload, self.connected)]

    def status_delays(self, seconds: float) -> list[float]:
        """Times rounds for about this long, and meanwhile the operator's `status`."""
        with closing(Helper(ask_for_status, self.server.state_dir)) as operator:
            operator.receive()
            take_turns([self], seconds)
            operator.send(None)
            delays, fewest = operator.receive()
        if fewest != self.connected:
            raise WrongResult(f"status showed {fewest:,} clients instead of {self.connected:,}")
        return list(delays)
