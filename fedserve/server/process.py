"""A server as the main job of a process."""

import asyncio
import gc
import logging
import os
import resource
import signal
from contextlib import suppress
from typing import TYPE_CHECKING

from fedserve.config import Config
from fedserve.seeding import claim_process
from fedserve.server.allocator import collect_garbage, keep_freed_memory
from fedserve.server.app import App

if TYPE_CHECKING:
    from fedserve.kernels.shards.ranks import Ranks

log = logging.getLogger("fedserve")


async def serve_until_signalled(
    config: Config, exit_when_done: bool, ranks: "Ranks | None" = None
) -> None:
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
    os.register_at_fork(after_in_child=_stop_listening_for_signals)
    claim_process()
    app = App(config, exits_when_done=exit_when_done, ranks=ranks)
    await app.start()
    gc.collect()
    gc.freeze()  # else each full collection walks all of torch, and calls wait for it
    collector = asyncio.create_task(collect_garbage())
    endings: list[asyncio.Task[object]] = [asyncio.create_task(signalled.wait())]
    if exit_when_done:
        endings.append(asyncio.create_task(_done(app)))
    await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
    for ending in endings:
        ending.cancel()
    await app.stop()
    collector.cancel()
    if exit_when_done:
        app.raise_for_trouble()


async def _done(app: App) -> None:
    while not app.is_done() or app.expects_sites():  # the operator may resume a run meanwhile
        await app.wait_until_done()
        await app.wait_for_sites()


def _stop_listening_for_signals() -> None:
    """Else a signal to a process that the task has forked would shut the server down."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
