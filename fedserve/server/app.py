"""Starts and stops everything that makes up a server."""

import asyncio
import logging
import time
from contextlib import AsyncExitStack

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from fedserve.access.certificates import load_certificate
from fedserve.access.enrolment import write_own_operator
from fedserve.access.members import read_members
from fedserve.config import Config
from fedserve.errors import ConfigError
from fedserve.server import operator
from fedserve.server.federation import Federation
from fedserve.server.gate import Gate
from fedserve.server.hub import Hub
from fedserve.server.plan import Embedding
from fedserve.server.tls import Tls
from fedserve.server.web import open_web
from fedserve.store.directory import lock
from fedserve.wire.addresses import is_loopback, split_address
from fedserve.wire.options import SERVER_OPTIONS, SERVICE

log = logging.getLogger("fedserve")

DRAIN_SECONDS = 10
_FAREWELL_SECONDS = 10
_SWEEP_SECONDS = 0.2
_RENEWAL_CHECK_SECONDS = 3600


class App:
    def __init__(self, config: Config, embedding: Embedding | None = None) -> None:
        self.config = config
        self.address = config.server.listen
        self.http_url: str | None = None
        self.hub = Hub(config)
        self._embedding = embedding or Embedding()
        self._teardown = AsyncExitStack()

    async def start(self) -> None:
        async with AsyncExitStack() as stack:
            settings, hub = self.config.server, self.hub
            stack.enter_context(lock(settings.state_dir))
            tls = self._security()
            gate = Gate(hub, secure=tls is not None)
            stack.push_async_callback(hub.close)
            await hub.start(self._embedding)

            server = grpc.aio.server(options=SERVER_OPTIONS)
            server.add_generic_rpc_handlers([Federation(hub, gate).handler()])
            operator.Operator(hub, gate).add_to(server)
            checks = health.aio.HealthServicer()
            health_pb2_grpc.add_HealthServicer_to_server(checks, server)
            for name in (SERVICE, operator.SERVICE):
                await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
            reflection.enable_server_reflection(
                (SERVICE, operator.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME), server
            )
            if web := open_web(hub, settings.listen):
                stack.callback(web.close)
                self.http_url = web.url
            self._bind(server, tls)
            hub.facts.update(address=self.address, http=self.http_url, started_at=time.time())
            _note_security(hub, gate, tls)
            write_own_operator(settings.state_dir, self.address, tls.certificate if tls else None)
            await server.start()
            stack.callback(asyncio.create_task(self._keep_house(gate, tls)).cancel)
            stack.push_async_callback(server.stop, DRAIN_SECONDS)
            stack.push_async_callback(checks.enter_graceful_shutdown)
            stack.callback(hub.begin_drain)
            if web:
                log.info("dashboard on %s, metrics on %s/metrics", web.url, web.url)
            admitted = "enrolled sites" if gate.needs_token else "any client on this machine"
            transport = "TLS" if tls else "plaintext"
            log.info("listening on %s (%s, for %s)", self.address, transport, admitted)
            self._teardown = stack.pop_all()

    def _security(self) -> Tls | None:
        """A server that has a certificate always uses it. Off loopback, it must have one."""
        state_dir, (host, _) = self.config.server.state_dir, split_address(self.address)
        certificate, members = load_certificate(state_dir), read_members(state_dir)
        if not is_loopback(host):
            missing = [] if certificate else ["`fedserve certify HOST`"]
            if not any(member.role == "site" for member in members.values()):
                missing.append("`fedserve enrol SITE`")
            if missing:
                raise ConfigError(
                    f"listening on {host} needs TLS and enrolled sites: "
                    f"run {' and '.join(missing)} first"
                )
        return Tls(state_dir, certificate) if certificate else None

    def _bind(self, server: grpc.aio.Server, tls: Tls | None) -> None:
        listen = self.config.server.listen
        try:
            if tls:
                port = server.add_secure_port(listen, tls.credentials())
            else:
                port = server.add_insecure_port(listen)
        except RuntimeError:
            raise ConfigError(f"cannot listen on {listen}: is it in use?") from None
        self.address = f"{split_address(listen)[0]}:{port}"

    async def _keep_house(self, gate: Gate, tls: Tls | None) -> None:
        renewal_check = time.monotonic() + _RENEWAL_CHECK_SECONDS
        while True:
            gate.sweep()
            if tls:
                tls.reload()
            if tls and time.monotonic() >= renewal_check:
                renewal_check += _RENEWAL_CHECK_SECONDS
                await asyncio.to_thread(tls.renew_if_due)
            _note_security(self.hub, gate, tls)
            await asyncio.sleep(_SWEEP_SECONDS)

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


def _note_security(hub: Hub, gate: Gate, tls: Tls | None) -> None:
    hub.facts.update(
        tls=tls is not None,
        enrolled_only=gate.needs_token,
        certificate_expires=tls.certificate.expires.timestamp() if tls else None,
    )
