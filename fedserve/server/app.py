"""Starts and stops everything that makes up a server."""

import asyncio
import logging
import time
from contextlib import AsyncExitStack

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from fedserve.config import Config
from fedserve.errors import ConfigError
from fedserve.server.federation import Federation
from fedserve.server.gate import Gate
from fedserve.server.hub import Hub
from fedserve.server.plan import Embedding
from fedserve.store.directory import lock
from fedserve.wire.addresses import is_loopback, split_address
from fedserve.wire.options import SERVER_OPTIONS, SERVICE

log = logging.getLogger("fedserve")

DRAIN_SECONDS = 10
_FAREWELL_SECONDS = 10


class App:
    def __init__(self, config: Config, embedding: Embedding | None = None) -> None:
        self.config = config
        self.address = config.server.listen
        self.hub = Hub(config.server)
        self._embedding = embedding or Embedding()
        self._teardown = AsyncExitStack()

    async def start(self) -> None:
        async with AsyncExitStack() as stack:
            settings = self.config.server
            host, _ = split_address(settings.listen)
            if not is_loopback(host):
                raise ConfigError(f"listening on {host} needs TLS and enrolled sites")
            stack.enter_context(lock(settings.state_dir))
            stack.push_async_callback(self.hub.close)
            await self.hub.start(self.config.run, self._embedding)

            server = grpc.aio.server(options=SERVER_OPTIONS)
            server.add_generic_rpc_handlers([Federation(self.hub, Gate(self.hub)).handler()])
            checks = health.aio.HealthServicer()
            health_pb2_grpc.add_HealthServicer_to_server(checks, server)
            await checks.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
            try:
                self.address = f"{host}:{server.add_insecure_port(settings.listen)}"
            except RuntimeError:
                raise ConfigError(f"cannot listen on {settings.listen}: is it in use?") from None
            await server.start()
            stack.push_async_callback(server.stop, DRAIN_SECONDS)
            stack.push_async_callback(checks.enter_graceful_shutdown)
            stack.callback(self.hub.begin_drain)
            log.info("listening on %s", self.address)
            self._teardown = stack.pop_all()

    async def stop(self) -> None:
        """Lets transfers under way finish, and commits any round that they complete."""
        await self._teardown.aclose()

    async def wait_until_done(self) -> None:
        """Until every run is over or has failed, and the clients have had time to hear of it."""
        runs = self.hub.runs.values()
        while not all(run.over or run.awaits_operator for run in runs):
            await asyncio.sleep(0.05)
        farewell = time.monotonic() + _FAREWELL_SECONDS
        while time.monotonic() < farewell and any(run.live[0].presence for run in runs if run.over):
            await asyncio.sleep(0.05)
