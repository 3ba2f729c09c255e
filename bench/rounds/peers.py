"""The other servers that can take part here."""

import fcntl
import socket
import struct
from contextlib import suppress
from pathlib import Path

from bench.machine import installed_version
from bench.rounds.contender import Contender
from bench.rounds.nvflare import NvFlare
from bench.rounds.workload import Workload

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1  # from <linux/sockios.h> and <linux/if.h>


def is_isolated() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def switch_on_loopback() -> None:
    """It starts off in a new network namespace."""
    if not is_isolated():
        return
    with socket.socket() as any_socket, suppress(PermissionError):  # then its maker has done it
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


class Peers:
    def __init__(self, folder: Path, flower: bool, nvflare: bool) -> None:
        self._folder = folder
        self.notes: list[str] = []
        self._flower = flower and self._has("Flower", installed_version("flwr"), "pip install flwr")
        self._nvflare = (
            nvflare
            and self._has("NVFlare", installed_version("nvflare"), "pip install nvflare")
            # It looks for free ports, and for its own address, on every interface.
            and self._has("NVFlare", is_isolated(), "unshare -rn python -m bench rounds")
        )
        self._float16 = self._nvflare and self._has(
            "NVFlare's float16", installed_version("bitsandbytes"), "pip install bitsandbytes"
        )

    def _has(self, peer: str, needed: object, remedy: str) -> bool:
        if not needed:
            self.notes.append(f"{peer} is left out; to add it: {remedy}")
        return bool(needed)

    def flower(self, workload: Workload) -> list[Contender]:
        if not self._flower:
            return []
        from bench.rounds.flower import Flower

        return [Flower(workload)]

    def nvflare(self, workload: Workload, narrow: bool) -> list[Contender]:
        """With `narrow`, in float16 as well. Its 8-bit and 4-bit filters need a GPU."""
        forms = [False] * self._nvflare + [True] * (narrow and self._float16)
        return [NvFlare(workload, self._folder, float16) for float16 in forms]
