"""Tunes glibc's malloc for a process that is all server. An embedded server leaves it alone."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from <malloc.h>


def keep_freed_memory() -> None:
    """Call it before gRPC starts its threads.

    By default each round's buffers go back to the kernel and are faulted in again, and each of
    gRPC's threads grows a heap of its own.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc takes
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
        mallopt(_M_ARENA_MAX, 1)
