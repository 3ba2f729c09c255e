"""Slow links on loopback: a TCP relay with one port, and so one link, for each site.

A link sends one slice of bytes after another at its rate, and each arrives half a round trip later.
It loses nothing and has no slow start, so it stands for TCP that is tuned to the link.
"""

import math
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection as Pipe
from queue import SimpleQueue
from typing import Any

from bench.rounds.processes import Helper

_SLICE_SECONDS, _BUFFER_SECONDS = 0.01, 0.05
_SMALLEST_SLICE, _LARGEST_SLICE = 1 << 10, 1 << 20
_BULK_BYTES = 8 << 10  # more than any request or receipt


@dataclass(frozen=True)
class Link:
    bits_per_second: float = math.inf
    """In each direction."""
    round_trip_seconds: float = 0.0

    def __str__(self) -> str:
        return f"{self.bits_per_second / 1e6:g} Mbit/s, {self.round_trip_seconds * 1e3:g} ms"

    def seconds_for(self, nbytes: float) -> float:
        return 8 * nbytes / self.bits_per_second

    @property
    def slice_bytes(self) -> int:
        nbytes = self.bits_per_second / 8 * _SLICE_SECONDS
        return int(min(max(nbytes, _SMALLEST_SLICE), _LARGEST_SLICE))

    @property
    def held_bytes(self) -> int:
        """The most that it takes from a sender whose receiver does not read."""
        seconds = self.round_trip_seconds + 2 * _BUFFER_SECONDS
        return int(self.slice_bytes * seconds / _SLICE_SECONDS)


@dataclass
class Traffic:
    """In one direction."""

    nbytes: int = 0
    bulk_start: float = math.inf
    bulk_end: float = -math.inf
    """When the first large slice began to leave, and when the last had left."""

    def share_of(self, link: Link, payload_bytes: int) -> float:
        """Of the link's rate, for one transfer. It is charged a round trip as well."""
        seconds = self.bulk_end - self.bulk_start + link.round_trip_seconds
        return link.seconds_for(payload_bytes) / seconds


class _Direction:
    """Of one link. All of a site's connections queue for it."""

    def __init__(self, link: Link) -> None:
        self.link, self._traffic = link, Traffic()
        self._lock, self._busy_until = threading.Lock(), 0.0

    def book(self, nbytes: int) -> float:
        """When the last of these bytes will have left."""
        with self._lock:
            start = max(self._busy_until, time.monotonic())
            self._busy_until = start + self.link.seconds_for(nbytes)
            self._traffic.nbytes += nbytes
            if nbytes >= min(_BULK_BYTES, self.link.slice_bytes):
                self._traffic.bulk_start = min(self._traffic.bulk_start, start)
                self._traffic.bulk_end = self._busy_until
            return self._busy_until

    def take_traffic(self) -> Traffic:
        with self._lock:
            traffic, self._traffic = self._traffic, Traffic()
            return traffic


class _Flow:
    """One direction of one connection. An empty slice is its end."""

    def __init__(self, source: socket.socket, sink: socket.socket, direction: _Direction) -> None:
        self._source, self._sink, self._direction = source, sink, direction
        self._slices: SimpleQueue[tuple[float, bytes]] = SimpleQueue()
        self._room, self._held = threading.Condition(), 0

    def carry(self) -> None:
        _start(self._take_in)
        while True:
            arrival, data = self._slices.get()
            _sleep_until(arrival)
            if not data:
                break
            with suppress(OSError):  # the receiver has gone, which the opposite flow passes on
                self._sink.sendall(data)
            with self._room:
                self._held -= len(data)
                self._room.notify()
        with suppress(OSError):
            self._sink.shutdown(socket.SHUT_WR)

    def _take_in(self) -> None:
        link = self._direction.link
        while True:
            data = b""
            with suppress(OSError):
                data = self._source.recv(link.slice_bytes)
            left = self._direction.book(len(data))
            self._slices.put((left + link.round_trip_seconds / 2, data))
            if not data:
                return
            _sleep_until(left - _BUFFER_SECONDS)
            with self._room:
                self._held += len(data)
                self._room.wait_for(lambda: self._held < link.held_bytes)


def _start(job: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=job, args=arguments, daemon=True)
    thread.start()
    return thread


def _sleep_until(moment: float) -> None:
    if (seconds := moment - time.monotonic()) > 0:
        time.sleep(seconds)


def _connect(site: socket.socket, server_address: str, up: _Direction, down: _Direction) -> None:
    host, port = server_address.split(":")
    with suppress(ConnectionError), site, socket.create_connection((host, int(port))) as server:
        for end in site, server:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for buffer in socket.SO_RCVBUF, socket.SO_SNDBUF:  # else they grow to megabytes
                end.setsockopt(socket.SOL_SOCKET, buffer, max(2 * up.link.slice_bytes, 1 << 17))
        upward = _start(_Flow(site, server, up).carry)
        _Flow(server, site, down).carry()
        upward.join()


def _accept(listener: socket.socket, server_address: str, up: _Direction, down: _Direction) -> None:
    while True:
        _start(_connect, listener.accept()[0], server_address, up, down)


def _relay(pipe: Pipe, server_address: str, link: Link, sites: int) -> None:
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(sites)]
    ups, downs = ([_Direction(link) for _ in listeners] for _ in range(2))
    for listener, up, down in zip(listeners, ups, downs, strict=True):
        _start(_accept, listener, server_address, up, down)
    pipe.send([f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners])
    with suppress(EOFError):
        while pipe.recv():
            pipe.send([each.take_traffic() for each in (*ups, *downs)])


class Relay(Helper):
    """Site i reaches the server at `addresses[i]`."""

    def __init__(self, server_address: str, link: Link, sites: int) -> None:
        super().__init__(_relay, server_address, link, sites)
        self.addresses: list[str] = self.receive()

    def take_traffic(self) -> list[Traffic]:
        """Since the last call: each site's to the server, and then each site's from it."""
        self.send(True)
        return list(self.receive())
