"""The read-only HTTP port: /metrics, /healthz, the dashboard and the JSON that it shows."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from importlib.resources import files
from pathlib import Path
from urllib.parse import urlsplit

from aiohttp import web

from fedserve.errors import ConfigError, StateError
from fedserve.runs.host import RunHost
from fedserve.runs.recent import recent_rounds
from fedserve.runs.run import Run
from fedserve.server.monitor.incidents import incidents
from fedserve.server.monitor.metrics import Metrics
from fedserve.server.monitor.status import ServerStatus, status_json
from fedserve.store.reader import RunReader
from fedserve.wire.addresses import is_loopback, split_address
from fedserve.wire.credentials import TOKEN_KEY, TOKEN_PREFIX

log = logging.getLogger("fedserve")
# aiohttp logs a traceback for each malformed request, which anyone can send.
_http_log = logging.getLogger("fedserve.http")
_http_log.disabled = True

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

MAX_CONNECTIONS = 64
CONNECTION_SECONDS = 20
_SCRIPTS = (
    "main",
    "api",
    "backdoors",
    "charts",
    "dom",
    "incidents",
    "map",
    "plot",
    "round",
    "sites",
    "tiles",
)
_LOOPBACKS = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}
_ASSETS = {
    "/": ("index.html", "text/html"),
    "/style.css": ("style.css", "text/css"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in _SCRIPTS},
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
    "Server": "fedserve",
}


class Web:
    def __init__(
        self, host: RunHost, status: ServerStatus, metrics: Metrics, may_view: Callable[[str], bool]
    ) -> None:
        """`may_view` says whether a token, or the lack of one, allows seeing the sites."""
        self._host, self._status, self._metrics, self._may_view = host, status, metrics, may_view
        self._names = {name.strip("[]").lower() for name in host.config.http_hosts}

        @web.middleware
        async def checked(request: web.Request, handler: Handler) -> web.StreamResponse:
            return await self._answer(request, handler)

        app = web.Application(middlewares=[checked])
        app.add_routes(web.get(path, self._asset) for path in _ASSETS)
        app.add_routes(
            [
                web.get("/healthz", self._health),
                web.get("/metrics", self._scrape),
                web.get("/api/status", self._server_status),
                web.get("/api/rounds", self._rounds),
                web.get("/api/round", self._round),
                web.get("/api/incidents", self._incidents),
            ]
        )
        self._runner = web.AppRunner(app, access_log=None, logger=_http_log, shutdown_timeout=1)

    async def open(self) -> str:
        """Returns the dashboard's URL."""
        await self._runner.setup()
        if address := self._host.config.http:
            try:
                return await self._listen(*split_address(address))
            except OSError as error:
                raise ConfigError(f"cannot serve HTTP on {address}: {error.strerror}") from None
        # After a port that the system chose, the next one may be about to go to someone else.
        port = split_address(self._host.config.listen)[1]
        wanted = port and (port + 1) % 65536
        try:
            return await self._listen("127.0.0.1", wanted)
        except OSError:
            log.warning("port %d is taken, so HTTP is served on a free one", wanted)
            return await self._listen("127.0.0.1", 0)

    async def _listen(self, host: str, port: int) -> str:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host.strip("[]"), port), family=family)
        self._listener = await asyncio.get_running_loop().create_server(
            lambda: _Arrival(self._admit), sock=listener
        )
        self._names.add(host.strip("[]").lower())
        host = _LOOPBACKS.get(host, host)  # a browser does not open the address that means "any"
        return f"http://{host}:{listener.getsockname()[1]}"

    def _admit(self, transport: asyncio.BaseTransport) -> None:
        """aiohttp bounds neither the number of connections nor the wait for a request."""
        assert self._runner.server
        if len(self._runner.server.connections) >= MAX_CONNECTIONS:
            transport.close()
            return
        connection = self._runner.server()
        transport.set_protocol(connection)
        connection.connection_made(transport)
        asyncio.get_running_loop().call_later(CONNECTION_SECONDS, _cut, connection)

    async def close(self) -> None:
        self._listener.close()
        await self._runner.cleanup()

    async def _answer(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            self._check_access(request)
            response = await handler(request)
        except web.HTTPException as error:
            response = web.Response(status=error.status, body=error.body, headers=error.headers)
        except ConfigError as error:
            response = web.Response(status=400, text=f"{error}\n")
        except StateError as error:
            response = web.Response(status=503, text=f"{error}\n")
        except Exception:
            log.exception("an HTTP request failed")
            raise
        response.headers.update(_HEADERS)
        response.force_close()
        return response

    def _check_access(self, request: web.Request) -> None:
        if request.path != "/healthz" and not self._host_is_ours(request):
            raise web.HTTPForbidden(text="add this host name to the server's http_hosts")
        token = request.headers.get(TOKEN_KEY, "").removeprefix(TOKEN_PREFIX)
        if request.path.startswith("/api/") and not self._may_view(token):
            raise web.HTTPUnauthorized(
                text="this is for operators; `fedserve dashboard` prints a link that lets you in",
                headers={"WWW-Authenticate": "Bearer"},
            )

    def _host_is_ours(self, request: web.Request) -> bool:
        """Else any web page could point its own name at this address and read the dashboard."""
        try:
            name = urlsplit(f"//{request.headers.get('Host', '')}").hostname or ""
        except ValueError:
            return False
        own_address = request.get_extra_info("sockname", [None])[0]
        return is_loopback(name) or name in {*self._names, own_address}

    async def _asset(self, request: web.Request) -> web.Response:
        name, kind = _ASSETS[request.path]
        body = (files(__package__) / "dashboard" / name).read_bytes()
        return web.Response(body=body, content_type=kind, charset="utf-8")

    async def _health(self, _: web.Request) -> web.Response:
        if self._host.draining:
            return web.Response(status=503, text="shutting down\n")
        return web.Response(text="ok\n")

    async def _scrape(self, _: web.Request) -> web.Response:
        kind = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=self._metrics.render(), headers=kind)

    async def _server_status(self, _: web.Request) -> web.Response:
        return web.json_response(text=status_json(self._status, self._host.runs.values()))

    async def _rounds(self, request: web.Request) -> web.Response:
        after, run = _round_number(request, "after") or 0, self._run(request)
        window = recent_rounds(run.config.clients_per_round)
        text = await asyncio.to_thread(_rounds_json, run.folder, after, window)
        return web.json_response(text=text)

    async def _round(self, request: web.Request) -> web.Response:
        """The record with that number, or else the one before it."""
        number, folder = _round_number(request, "number") or 0, self._run(request).folder

        def read() -> str:
            with RunReader(folder) as stored:
                return next((x.to_json() for x in stored.history_before(number + 1, 1)), "null")

        return web.json_response(text=await asyncio.to_thread(read))

    async def _incidents(self, request: web.Request) -> web.Response:
        query = request.query.get("site", ""), _round_number(request, "before")
        found, before = await asyncio.to_thread(incidents, self._run(request).folder, *query)
        return web.json_response({"incidents": [x._asdict() for x in found], "before": before})

    def _run(self, request: web.Request) -> Run:
        return self._host.find(request.query.get("run", ""))


def _round_number(request: web.Request, key: str) -> int | None:
    if (text := request.query.get(key)) is None:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise ConfigError(f"{key} must be a round's number")
    return int(text)


def _rounds_json(folder: Path, after: int, window: int) -> str:
    with RunReader(folder) as stored:
        records = ",".join(record.to_json() for record in stored.history(after, window))
    return f'{{"window": {window}, "rounds": [{records}]}}'


def _cut(connection: web.RequestHandler) -> None:
    if connection.transport:
        connection.transport.abort()


class _Arrival(asyncio.Protocol):
    def __init__(self, admit: Callable[[asyncio.BaseTransport], None]) -> None:
        self._admit = admit

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._admit(transport)
