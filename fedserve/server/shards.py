"""A server that torchrun has started several times: the first rank serves, and all hold columns."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from fedserve.config import ServerConfig
from fedserve.kernels.shards import is_launched
from fedserve.server.allocator import keep_freed_memory

if TYPE_CHECKING:
    from fedserve.kernels.shards.ranks import Ranks

log = logging.getLogger("fedserve")


@contextmanager
def other_ranks(server: ServerConfig) -> Iterator["Ranks | None"]:
    """None without torchrun. Any rank but the first stays in here until its process ends."""
    if not is_launched():
        yield None
        return
    from fedserve.kernels.cpu import CpuBackend
    from fedserve.kernels.shards.holder import Holder
    from fedserve.kernels.shards.joining import join
    from fedserve.kernels.shards.ranks import Ranks

    keep_freed_memory()
    patience = server.limits.stall_seconds
    link, backend = join(server.shard_interface, server.device, server.threads, patience)
    if link.rank:
        for number in (signal.SIGTERM, signal.SIGINT):  # rank 0 may yet have a round to commit
            signal.signal(number, signal.SIG_IGN)
        log.info("rank %d of %d holds columns on %s", link.rank, link.size, backend.describe())
        Holder(link, backend, CpuBackend(server.threads), server.state_dir).serve()
        os._exit(0)
    log.info("rank 0 of %d serves, over %s", link.size, "NCCL" if link.joins_cards else "Gloo")
    ranks = Ranks(link, backend.name)
    try:
        yield ranks
    finally:
        ranks.feed.stop()
