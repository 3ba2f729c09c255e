"""The relay, between plain sockets. No test asks it to be fast, only never faster than its link."""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from bench.rounds.link import Link, Relay


@pytest.fixture
def linked():
    """Makes a relay, and both ends of a connection for each of `sites`."""
    with ExitStack() as stack:

        def make(link, sites):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            address = f"127.0.0.1:{listener.getsockname()[1]}"
            relay = stack.enter_context(closing(Relay(address, link, max(sites) + 1)))
            pairs = []
            for site in sites:
                host, port = relay.addresses[site].split(":")
                near = stack.enter_context(socket.create_connection((host, int(port)), 60))
                pairs.append((near, stack.enter_context(listener.accept()[0])))
            return relay, pairs

        yield make


def pass_on(data, sender, receiver):
    with ThreadPoolExecutor(1) as pool, receiver.makefile("rb") as stream:
        pool.submit(lambda: (sender.sendall(data), sender.shutdown(socket.SHUT_WR)))
        return stream.read()


def test_bytes_arrive_whole_and_late_and_are_counted_each_way(linked):
    link = Link(80e6, 0.1)
    relay, [(site, server)] = linked(link, [1])
    up, down, start = os.urandom(700_001), os.urandom(300_000), time.monotonic()
    assert pass_on(up, site, server) == up
    assert pass_on(down, server, site) == down
    assert time.monotonic() - start >= 0.1 + 0.1
    traffic = relay.take_traffic()
    assert [each.nbytes for each in traffic] == [0, len(up), 0, len(down)]
    assert 0 < traffic[1].share_of(link, len(up)) < 0.5  # 70 ms of bytes, and the round trip
    assert not any(each.nbytes for each in relay.take_traffic())


def test_the_connections_of_a_site_share_its_link(linked):
    _, pairs = linked(Link(8e6), [0, 0, 0])
    data, start = os.urandom(100_000), time.monotonic()
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda pair: pass_on(data, *pair), pairs)) == [data] * 3
    assert time.monotonic() - start >= 0.3


def test_a_receiver_that_does_not_read_stops_the_sender(linked):
    link = Link(800e6, 0.02)
    relay, [(site, _)] = linked(link, [0])
    site.settimeout(0.3)
    with pytest.raises(TimeoutError):
        for _ in range(200):
            site.sendall(bytes(1 << 20))
    assert relay.take_traffic()[0].nbytes < 2 * link.held_bytes  # some is in kernel buffers
