"""Memory settings for a process that is all server. An embedded server leaves them alone."""

import asyncio
import ctypes
import gc
import platform
import time

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from <malloc.h>
_NEVER = 2**31 - 1
_CHECK_SECONDS, _SECONDS_PER_TASK = 5, 0.03


def keep_freed_memory() -> None:
    """Call it before gRPC starts its threads.

    By default each round's buffers go back to the kernel and are faulted in again, and each of
    gRPC's threads grows a heap of its own.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)  # else a vector of over 32 MiB is always fresh memory
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
        mallopt(_M_ARENA_MAX, 1)


async def collect_garbage() -> None:
    """Takes over Python's full collections, which stop the server while they walk every open call.

    Renewed polls look like growth to Python, which then starts one every few seconds. Here they
    get rarer as they get longer. Young objects are collected as usual.
    """
    gc.set_threshold(*gc.get_threshold()[:2], _NEVER)
    last = time.monotonic()
    while True:
        await asyncio.sleep(_CHECK_SECONDS)
        if time.monotonic() - last >= _SECONDS_PER_TASK * len(asyncio.all_tasks()):
            gc.collect()
            last = time.monotonic()
