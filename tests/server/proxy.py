"""A loopback TCP relay that misbehaves as real networks do."""

import math
import select
import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress


@contextmanager
def relay(
    address,
    idle_seconds=60,
    bytes_per_second=None,
    cuts=lambda received: False,
    cuts_after=math.inf,
):
    """Yields the relay's address, and a list that grows by one for each connection.

    `cuts` is asked whether to drop a connection, given the bytes that the server has sent on it.
    `cuts_after` counts both ways. `bytes_per_second` may be a pair: to the server, and from it.
    """
    connections = []
    rates = bytes_per_second if isinstance(bytes_per_second, tuple) else (bytes_per_second,) * 2

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            connections.append(self.client_address)
            host, port = address.split(":")
            with suppress(OSError), socket.create_connection((host, int(port))) as upstream:
                other = {self.request: upstream, upstream: self.request}
                received = carried = 0
                while ready := select.select(list(other), [], [], idle_seconds)[0]:
                    if not (data := ready[-1].recv(1 << 16)):
                        return
                    received += len(data) * (ready[-1] is upstream)
                    carried += len(data)
                    if cuts(received) or carried > cuts_after:
                        return
                    other[ready[-1]].sendall(data)
                    rate = rates[ready[-1] is upstream]
                    time.sleep(len(data) / rate if rate else 0)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}", connections
        finally:
            server.shutdown()
