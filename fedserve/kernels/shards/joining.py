"""Connects the ranks that torchrun has started, on loopback or on one private interface."""

import fcntl
import ipaddress
import logging
import os
import secrets
import socket
import struct
import time
from datetime import timedelta
from importlib.metadata import version
from typing import Any

import torch.distributed as dist

from fedserve.errors import ConfigError, DeviceError, unknown_choice
from fedserve.kernels.base import Backend
from fedserve.kernels.cpu import CpuBackend
from fedserve.kernels.devices import choose_backend
from fedserve.kernels.shards import ON_LOOPBACK
from fedserve.kernels.shards.link import FOR_EVER, Link
from fedserve.names import one_line, parse_device

log = logging.getLogger("fedserve")

_JOIN_SECONDS = 600
_SIOCGIFADDR = 0x8915  # from <linux/sockios.h>
_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID")


def join(
    interface: str | None, device: str, threads: int | None, patience: float
) -> tuple[Link, Backend]:
    """This rank's link, and its own device."""
    rank, size, local_rank, local_size = (int(os.environ[name]) for name in _RANK_VARIABLES[:4])
    if size > local_size and not interface:
        raise ConfigError(
            "the ranks are on several machines, and nothing authenticates or encrypts their "
            'traffic: name a private network\'s interface in [server], as shard_interface = "eth1"'
        )
    os.environ["GLOO_SOCKET_IFNAME"] = _private(interface or "lo")
    os.environ["NCCL_SOCKET_IFNAME"] = f"={interface or 'lo'}"
    if rank == 0 and os.environ["TORCHELASTIC_RUN_ID"] != ON_LOOPBACK:
        log.warning(
            "torchrun itself listens on every interface, and trusts whoever connects: %s",
            "close its ports to other networks" if interface else "add `--rdzv-backend loopback`",
        )
    backend = _own_backend(device, local_rank, threads)
    try:
        store = next(dist.rendezvous("env://", timeout=timedelta(seconds=_JOIN_SECONDS)))[0]
        store = dist.PrefixStore(_meeting(store, rank, size), store)
        link = _connect(store, rank, size, not backend.is_host, patience)
    except RuntimeError as error:
        raise DeviceError(f"rank {rank} cannot reach the others: {one_line(str(error))}") from error
    for name in _RANK_VARIABLES:  # else a task's libraries would wait for the other ranks
        del os.environ[name]
    return link, backend


def _private(interface: str) -> str:
    if interface not in (names := [name for _, name in socket.if_nameindex()]):
        raise unknown_choice("shard_interface", interface, names)
    try:
        with socket.socket() as probe:
            reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", interface.encode()))
    except OSError as error:
        raise ConfigError(f"shard_interface {interface!r} has no IPv4 address") from error
    if (address := ipaddress.ip_address(reply[20:24])).is_global:
        raise ConfigError(
            f"shard_interface {interface!r} has the public address {address}, and nothing "
            "authenticates the ranks' traffic; name a private network's"
        )
    return interface


def _own_backend(device: str, local_rank: int, threads: int | None) -> Backend:
    """A machine's ranks take its cards in order."""
    kind, first = parse_device(device)
    if kind != "cpu":
        try:
            return choose_backend(f"cuda:{(first or 0) + local_rank}", threads)
        except DeviceError as error:
            if kind == "cuda":
                raise
            log.info("this rank has no usable GPU: %s", error.__cause__)
    return CpuBackend(threads)


def _meeting(store: Any, rank: int, size: int) -> str:
    """A name for this start that all ranks agree on: the store still has earlier starts' keys."""
    name = secrets.token_hex(16)
    if rank:
        store.set(f"fedserve/rank/{rank}", name)
        meeting = str(store.get(f"fedserve/invitation/{name}").decode())
        store.set(f"{meeting}/present/{rank}", "")
        return meeting
    end = time.monotonic() + _JOIN_SECONDS
    while absent := [r for r in range(1, size) if not store.check([f"{name}/present/{r}"])]:
        if time.monotonic() > end:
            raise DeviceError(f"rank {absent[0]} has not come within {_JOIN_SECONDS} s")
        for peer in absent:
            store.set(f"fedserve/invitation/{store.get(f'fedserve/rank/{peer}').decode()}", name)
        time.sleep(0.05)
    return name


def _connect(store: Any, rank: int, size: int, has_card: bool, patience: float) -> Link:
    """Not as torch's default group, which a task's libraries would take for their own."""
    store.set(f"version/{rank}", own := version("fedserve"))
    store.set(f"card/{rank}", "yes" if has_card and dist.is_nccl_available() else "no")
    if (first := store.get("version/0").decode()) != own:
        raise ConfigError(f"rank {rank} has fedserve {own}, and rank 0 has {one_line(first)}")
    hosts = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=_JOIN_SECONDS))
    cards = None
    if all(store.get(f"card/{each}") == b"yes" for each in range(size)):
        timeout: Any = timedelta(seconds=FOR_EVER / 1000)  # torch's stubs lack this form
        cards = dist.ProcessGroupNCCL(dist.PrefixStore("cards", store), rank, size, timeout)
    return Link(hosts, cards, patience)
