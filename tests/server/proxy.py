"""A loopback TCP relay that misbehaves as real networks do."""

import select
import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress


@contextmanager
def relay(address, idle_seconds=60, bytes_per_second=None, cuts=lambda received: False):
    """Yields the relay's address, and a list that grows by one for each connection.

    `cuts` is asked whether to drop a connection, given the bytes that the server has sent on it.
    """
    connections = []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            connections.append(self.client_address)
            host, port = address.split(":")
            with suppress(OSError), socket.create_connection((host, int(port))) as upstream:
                other = {self.request: upstream, upstream: self.request}
                received = 0
                while ready := select.select(list(other), [], [], idle_seconds)[0]:
                    if not (data := ready[-1].recv(1 << 16)):
                        return
                    received += len(data) * (ready[-1] is upstream)
                    if cuts(received):
                        return
                    other[ready[-1]].sendall(data)
                    time.sleep(len(data) / bytes_per_second if bytes_per_second else 0)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}", connections
        finally:
            server.shutdown()
