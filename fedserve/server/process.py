"""A server as the main job of a process."""

import asyncio
import logging
import resource
import signal
from contextlib import suppress

from fedserve.config import Config
from fedserve.errors import FedserveError
from fedserve.server.app import App

log = logging.getLogger("fedserve")


async def serve_until_signalled(config: Config, exit_when_done: bool) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # each connected client takes a descriptor
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    signalled = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    app = App(config)
    await app.start()
    endings = [asyncio.create_task(signalled.wait())]
    if exit_when_done:
        endings.append(asyncio.create_task(app.wait_until_done()))
    await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
    for ending in endings:
        ending.cancel()
    log.info("shutting down")
    await app.stop()
    for run in app.hub.runs.values():
        if exit_when_done and run.state == "failed":
            raise FedserveError(f"run {run.name} failed: {run.error}")
