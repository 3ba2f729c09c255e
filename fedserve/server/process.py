"""A server as the main job of a process."""

import asyncio
import gc
import logging
import resource
import signal
from contextlib import suppress

from fedserve.config import Config
from fedserve.errors import FedserveError
from fedserve.server.allocator import collect_garbage, keep_freed_memory
from fedserve.server.app import App

log = logging.getLogger("fedserve")


async def serve_until_signalled(config: Config, exit_when_done: bool) -> None:
    keep_freed_memory()  # before gRPC has threads
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # each connected client takes a descriptor
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    signalled = asyncio.Event()

    def begin_shutdown() -> None:
        signalled.set()
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # no worse than a crash, which loses nothing
        log.info("shutting down; Ctrl-C ends the server at once")

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, begin_shutdown)
    app = App(config)
    await app.start()
    gc.collect()
    gc.freeze()  # else each full collection walks all of torch, and calls wait for it
    collector = asyncio.create_task(collect_garbage())
    endings: list[asyncio.Task[object]] = [asyncio.create_task(signalled.wait())]
    if exit_when_done:
        endings.append(asyncio.create_task(app.wait_until_done()))
    await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
    for ending in endings:
        ending.cancel()
    await app.stop()
    collector.cancel()
    for run in app.hub.runs.values():
        if exit_when_done and run.state == "failed":
            raise FedserveError(f"run {run.name} failed: {run.error}")
