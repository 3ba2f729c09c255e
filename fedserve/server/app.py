"""Starts and stops everything that makes up a server."""

import asyncio
import logging
import math
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from fedserve.access.certificates import load_certificate
from fedserve.access.enrolment import write_own_operator
from fedserve.access.members import read_members
from fedserve.config import Config
from fedserve.errors import ConfigError, FedserveError
from fedserve.names import some_of
from fedserve.runs.embedding import Embedding
from fedserve.runs.host import RunHost
from fedserve.server.monitor.roundlog import log_round
from fedserve.server.monitor.status import ServerStatus
from fedserve.server.monitor.trackers.trackers import Trackers
from fedserve.server.rpc import operator
from fedserve.server.rpc.authentication import Authenticator
from fedserve.server.rpc.calls import Calls
from fedserve.server.rpc.federation import Federation
from fedserve.server.rpc.tls import Tls
from fedserve.store.directory import lock
from fedserve.wire.addresses import is_loopback, split_address
from fedserve.wire.options import SERVER_OPTIONS, SERVICE

if TYPE_CHECKING:
    from fedserve.kernels.shards.ranks import Ranks

log = logging.getLogger("fedserve")

DRAIN_SECONDS = 10
_SWEEP_SECONDS = 0.2
_RENEWAL_CHECK_SECONDS = 3600


class App:
    def __init__(
        self,
        config: Config,
        embedding: Embedding | None = None,
        exits_when_done: bool = False,
        ranks: "Ranks | None" = None,
    ) -> None:
        self.config = config
        self.status = ServerStatus(config.server.listen, time.time())
        self.host = RunHost(config)
        self.host.listeners.append(log_round)
        self._ranks = ranks
        if ranks:
            from fedserve.kernels.shards.backend import ShardedBackend

            self.host.spread = partial(ShardedBackend, ranks)
        self._embedding, self._exits_when_done = embedding or Embedding(), exits_when_done
        self._refused_calls: Counter[str] = Counter()
        self._teardown = AsyncExitStack()

    async def start(self) -> None:
        async with AsyncExitStack() as stack:
            stack.enter_context(lock(self.config.server.state_dir))
            self._tls = tls = self._security()
            self._authenticator = Authenticator(self.host, secure=tls is not None)
            trackers = Trackers(self.host)
            stack.push_async_callback(trackers.close)
            stack.push_async_callback(self.host.close)
            await self.host.start(self._embedding)
            server, checks = await self._services()
            if self.config.server.http is not False:
                await self._open_web(stack)
            self._bind(server)
            self._note_security()
            problem = self._write_operator_file()
            await server.start()
            stack.callback(asyncio.create_task(self._keep_house(problem is not None)).cancel)
            stack.push_async_callback(server.stop, DRAIN_SECONDS)
            stack.push_async_callback(checks.enter_graceful_shutdown)
            stack.callback(self.host.begin_drain)
            if problem:
                log.error("commands cannot reach this server until it can write: %s", problem)
            self._announce()
            trackers.catch_up()
            self._teardown = stack.pop_all()

    def _security(self) -> Tls | None:
        """A server that has a certificate always uses it. Off loopback, it must have one."""
        state_dir, (host, _) = self.config.server.state_dir, split_address(self.status.address)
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

    async def _services(self) -> tuple[grpc.aio.Server, health.aio.HealthServicer]:
        authenticator, limits = self._authenticator, self.config.server.limits
        sites, operators = (
            Calls(authenticator, role, limits, self._refused_calls) for role in ("site", "operator")
        )
        server = grpc.aio.server(options=SERVER_OPTIONS)
        federation = Federation(authenticator, limits, self._exits_when_done)
        server.add_generic_rpc_handlers([federation.handler(sites)])
        operator.Operator(self.host, authenticator, self.status).add_to(server, operators)
        checks = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        for name in (SERVICE, operator.SERVICE):
            await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
        reflection.enable_server_reflection(
            (SERVICE, operator.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME), server
        )
        return server, checks

    async def _open_web(self, stack: AsyncExitStack) -> None:
        from fedserve.server.monitor.metrics import Metrics
        from fedserve.server.monitor.web import Web

        between_ranks = self._ranks.link.moved if self._ranks else {}
        metrics = Metrics(self.host, self.status, self._refused_calls, between_ranks)
        web = Web(self.host, self.status, metrics, self._authenticator.may_view)
        self.status.http = await web.open()
        stack.push_async_callback(web.close)

    def _bind(self, server: grpc.aio.Server) -> None:
        listen = self.config.server.listen
        try:
            if self._tls:
                port = server.add_secure_port(listen, self._tls.credentials())
            else:
                port = server.add_insecure_port(listen)
        except RuntimeError:
            raise ConfigError(f"cannot listen on {listen}: is it in use?") from None
        self.status.address = f"{split_address(listen)[0]}:{port}"

    def _write_operator_file(self) -> OSError | None:
        """A full disk must not keep the server from starting."""
        certificate = self._tls.certificate if self._tls else None
        try:
            token = write_own_operator(
                self.config.server.state_dir, self.status.address, certificate
            )
        except OSError as error:
            return error
        self._authenticator.sign_passes_with(token)
        return None

    def _announce(self) -> None:
        status = self.status
        if status.http:
            way_in = " (`fedserve dashboard` lets you in)" if status.enrolled_only else ""
            log.info("dashboard on %s%s, metrics on %s/metrics", status.http, way_in, status.http)
            http = self.config.server.http
            if http and not is_loopback(split_address(http)[0]):
                log.warning("HTTP on %s has no TLS: whoever is on its network can read it", http)
        admitted = "enrolled sites" if status.enrolled_only else "any client on this machine"
        transport = "TLS" if status.tls else "plaintext"
        log.info("listening on %s (%s, for %s)", status.address, transport, admitted)

    def _note_security(self) -> None:
        self.status.tls = self._tls is not None
        self.status.enrolled_only = self._authenticator.needs_token
        if self._tls:
            self.status.certificate_expires = self._tls.certificate.expires.timestamp()

    async def _keep_house(self, operator_file_is_due: bool) -> None:
        tls, renewal_check = self._tls, time.monotonic() + _RENEWAL_CHECK_SECONDS
        while True:
            self._authenticator.sweep()
            if tls:
                tls.reload()
            if tls and time.monotonic() >= renewal_check:
                renewal_check += _RENEWAL_CHECK_SECONDS
                await asyncio.to_thread(tls.renew_if_due)
            if operator_file_is_due:
                with suppress(FedserveError):
                    operator_file_is_due = self._write_operator_file() is not None
            self._note_security()
            await asyncio.sleep(_SWEEP_SECONDS)

    async def stop(self) -> None:
        """Lets transfers under way finish, and commits any round that they complete."""
        await self._teardown.aclose()

    def is_done(self) -> bool:
        """Whether no run is likely to go on without its operator."""
        runs = self.host.runs.values()
        return all(run.over or run.awaits_operator or run.state == "stalled" for run in runs)

    def expects_sites(self) -> bool:
        return any(run.expects_sites() for run in self.host.runs.values())

    async def wait_until_done(self) -> None:
        while not self.is_done():
            await asyncio.sleep(0.05)

    async def wait_for_sites(self, seconds: float = math.inf) -> None:
        """Until each site of a run that is over has the final model, or has had its time."""
        runs, started, told = self.host.runs.values(), time.monotonic(), False
        while time.monotonic() - started < seconds and self.expects_sites():
            if not told and time.monotonic() - started > 1:
                told = True
                for run in runs:
                    if run.over and (names := run.expected_sites()):
                        waiting = "waiting for %s to fetch the final model, for at most %.0f s"
                        log.info(waiting, some_of(names), min(seconds, run.longest_farewell))
            await asyncio.sleep(0.05)

    def raise_for_trouble(self) -> None:
        for run in self.host.runs.values():
            if run.state in ("failed", "stalled"):
                raise FedserveError(f"run {run.name} {run.state}: {run.error}")
