"""The read-only HTTP port: /metrics, /healthz, the dashboard and the JSON that it shows.

Requests are served by threads, so that reading history never holds up a round.
"""

import asyncio
import json
import logging
import socket
import threading
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from socketserver import ThreadingTCPServer
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlsplit

from fedserve.errors import ConfigError, StateError
from fedserve.server.hub import Hub
from fedserve.server.ledger import recent_rounds
from fedserve.server.metrics import Metrics
from fedserve.server.status import server_status
from fedserve.store.reader import RunReader
from fedserve.wire.addresses import is_loopback, split_address

log = logging.getLogger("fedserve")
T = TypeVar("T")

MAX_CONNECTIONS = 64
TIMEOUT_SECONDS = 10
_TEXT, _JSON = "text/plain; charset=utf-8", "application/json"
_ASSETS = {
    "/": ("index.html", "text/html; charset=utf-8"),
    "/style.css": ("style.css", "text/css"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in ("main", "charts", "dom")},
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Web(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, hub: Hub, address: str) -> None:
        """Call it on the event loop. Raises `OSError` if the address cannot be had."""
        host, port = split_address(address)
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host.strip("[]"), port), _Request)
        self.url = f"http://{host}:{self.server_address[1]}"
        self.hosts = {name.strip("[]").lower() for name in (host, *hub.config.http_hosts)}
        self._hub, self._metrics = hub, Metrics(hub)
        self._loop = asyncio.get_running_loop()
        self._slots = threading.Semaphore(MAX_CONNECTIONS)
        self.socket.setblocking(False)
        self._loop.add_reader(self.socket, self._accept)

    def _accept(self) -> None:
        try:
            connection, peer = self.get_request()
        except OSError:
            return
        if self._slots.acquire(blocking=False):
            self.process_request(connection, peer)
        else:
            connection.close()

    def shutdown_request(self, request: Any) -> None:
        super().shutdown_request(request)
        self._slots.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("an HTTP request from %s failed", client_address, exc_info=True)

    def close(self) -> None:
        self._loop.remove_reader(self.socket)
        self.server_close()

    def _on_loop(self, read: Callable[[], T]) -> T:
        async def call() -> T:
            return read()

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result(TIMEOUT_SECONDS)

    def page(self, path: str, query: dict[str, str]) -> tuple[HTTPStatus, str, bytes]:
        hub = self._hub
        if path in _ASSETS:
            name, kind = _ASSETS[path]
            return HTTPStatus.OK, kind, (files(__package__) / "dashboard" / name).read_bytes()
        if path == "/metrics":
            kind = "text/plain; version=0.0.4; charset=utf-8"
            return HTTPStatus.OK, kind, self._on_loop(self._metrics.render)
        if path == "/healthz":
            if self._on_loop(hub.draining.is_set):
                return HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, b"shutting down\n"
            return HTTPStatus.OK, _TEXT, b"ok\n"
        if path == "/api/status":
            status = self._on_loop(lambda: json.dumps(server_status(hub, list(hub.runs.values()))))
            return HTTPStatus.OK, _JSON, status.encode()
        if path == "/api/rounds":
            return HTTPStatus.OK, _JSON, self._rounds(query).encode()
        return HTTPStatus.NOT_FOUND, _TEXT, b"there is no such page\n"

    def _rounds(self, query: dict[str, str]) -> str:
        after = query.get("after", "0")
        if not (after.isascii() and after.isdigit() and len(after) < 19):
            raise ConfigError("after must be a round's number")
        run = self._on_loop(partial(self._hub.find, query.get("run", "")))
        window = recent_rounds(run.config.clients_per_round)
        with RunReader(run.folder) as stored:
            records = ",".join(record.to_json() for record in stored.history(int(after), window))
        return f'{{"window": {window}, "rounds": [{records}]}}'


class _Request(BaseHTTPRequestHandler):
    server: Web
    timeout = TIMEOUT_SECONDS

    def do_GET(self) -> None:
        status, kind, body = self._answer()
        self.send_response_only(status)
        for key, value in {**_HEADERS, "Content-Type": kind, "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def _answer(self) -> tuple[HTTPStatus, str, bytes]:
        if not self._host_is_ours():
            return HTTPStatus.FORBIDDEN, _TEXT, b"add this host name to the server's http_hosts\n"
        if self.command not in ("GET", "HEAD"):
            return HTTPStatus.METHOD_NOT_ALLOWED, _TEXT, b"this port is read-only\n"
        path, _, query = self.path.partition("?")
        try:
            return self.server.page(path, dict(parse_qsl(query)))
        except ConfigError as error:
            return HTTPStatus.BAD_REQUEST, _TEXT, f"{error}\n".encode()
        except (StateError, TimeoutError) as error:
            cause = str(error) or "the server is busy"
            return HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, f"{cause}\n".encode()

    def _host_is_ours(self) -> bool:
        """Else any web page could point its own name at this address and read the dashboard."""
        try:
            host = urlsplit(f"//{self.headers.get('Host', '')}").hostname or ""
        except ValueError:
            return False
        return is_loopback(host) or host in {*self.server.hosts, self.connection.getsockname()[0]}

    def log_message(self, format: str, *args: Any) -> None:
        log.debug(f"HTTP: {format}", *args)


def open_web(hub: Hub, listen: str) -> Web | None:
    if hub.config.http is False:
        return None
    if address := hub.config.http:
        try:
            web = Web(hub, address)
        except OSError as error:
            raise ConfigError(f"cannot serve HTTP on {address}: {error.strerror}") from None
        if not is_loopback(split_address(address)[0]):
            log.warning("anyone who can reach %s can read the sites' names and weights", address)
        return web
    # After a port that the system chose, the next one may be about to go to someone else.
    port = split_address(listen)[1]
    wanted = port and (port + 1) % 65536
    try:
        return Web(hub, f"127.0.0.1:{wanted}")
    except OSError:
        log.warning("port %d is taken, so HTTP is served on a free one", wanted)
        return Web(hub, "127.0.0.1:0")
