"""Decides who a caller is, and which run it may use."""

import asyncio
import hmac
import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import grpc

from fedserve.access.members import Member, hash_token, read_members, register_path
from fedserve.errors import ConfigError, StateError, unknown_choice
from fedserve.files import fingerprint
from fedserve.names import check_name, one_line
from fedserve.runs.errors import Busy
from fedserve.runs.host import RunHost
from fedserve.runs.run import Run
from fedserve.server.rpc.refusals import CallRefused, malformed
from fedserve.wire.credentials import TOKEN_KEY, TOKEN_PREFIX
from fedserve.wire.federation_pb2 import Caller

log = logging.getLogger("fedserve")

MAX_CALLS_PER_CREDENTIAL = 64
_Code = grpc.StatusCode


@dataclass(frozen=True)
class Site:
    run: Run
    client_id: str
    enrolled_examples: int | None


class Authenticator:
    """Callers without a token get in only on plaintext loopback, until a site is enrolled.

    Make it before the host has runs, whose stored assignments would else pass for strangers'.
    """

    def __init__(self, host: RunHost, secure: bool) -> None:
        self._host = host
        self._path = register_path(host.config.state_dir)
        self._read_at: object = "never"
        self._damaged = False
        self._by_name: dict[str, Member] = {}
        self._by_hash: dict[str, Member] = {}
        self._calls: dict[str, set[asyncio.Timeout]] = {}  # by token hash; "" for no token
        self._pass_key = secrets.token_bytes()
        self.needs_token = secure
        host.admits, host.enrolled = self._admits, self._enrolled
        self.refresh()

    def refresh(self) -> None:
        """Acts on any change to the register. Every call checks, so none is let in on old news."""
        if fingerprint(self._path) != self._read_at:
            self._read_register()

    def _read_register(self) -> None:
        self._read_at = fingerprint(self._path)
        try:
            members = read_members(self._host.config.state_dir)
        except StateError as error:
            if not self._damaged:
                log.error("every call is refused for now: %s", error)
            self._damaged = True
            return
        before, self._by_name, self._damaged = self._by_name, members, False
        self._by_hash = {member.token_hash: member for member in members.values()}
        if not self.needs_token and any(member.role == "site" for member in members.values()):
            self.needs_token = True
            self._cut_calls("")
            for run in self._host.runs.values():
                run.evict(lambda _: True, "the server now admits only enrolled sites")
        for name, old in before.items():
            if members.get(name) != old:
                self._withdraw(old)

    def _withdraw(self, old: Member) -> None:
        """Takes away whatever `old` allowed and its successor does not."""
        new = self._by_hash.get(old.token_hash)
        revoked = new is None or new.revoked_at is not None
        lost = [
            run
            for run in self._host.runs.values()
            if old.may_join(run.name) and not (new and new.may_join(run.name))
        ]
        for run in lost:
            run.evict(old.name.__eq__, "its access was revoked")
        if revoked or lost:
            self._cut_calls(old.token_hash)
        if revoked and old.revoked_at is None:
            log.warning("%s %s is revoked", old.role, old.name)

    def sweep(self) -> None:
        if self._damaged:  # the cause may have passed, such as a lack of file descriptors
            self._read_register()
        self.refresh()

    def _admits(self, run: str, client: str) -> bool:
        """By the last register that could be read."""
        member = self._by_name.get(client)
        return not self.needs_token or bool(member and member.may_join(run))

    def _enrolled(self, run: str) -> Iterator[str]:
        return (name for name, member in self._by_name.items() if member.may_join(run))

    def _turned_away(self, member: Member, refusal: CallRefused) -> CallRefused:
        """Only the operator's `status` can show that a site keeps trying."""
        for name, run in self._host.runs.items():
            if member.role == "site" and (member.runs is None or name in member.runs):
                run.note_turned_away(member.name, one_line(str(refusal)))
        return refusal

    def _cut_calls(self, token_hash: str) -> None:
        for call in self._calls.get(token_hash, ()):
            if not call.expired():
                call.reschedule(0)

    def identify(self, context: Any) -> Member | None:
        """The holder of the call's token; None for a caller that has none and needs none."""
        self.refresh()
        if self._damaged:
            raise CallRefused(_Code.UNAVAILABLE, "the server cannot read its enrolled sites")
        values = [value for key, value in context.invocation_metadata() or () if key == TOKEN_KEY]
        if not values and not self.needs_token:
            return None
        if not values:
            raise CallRefused(
                _Code.UNAUTHENTICATED,
                "only enrolled sites are admitted; use the credentials file from `fedserve enrol`",
            )
        member = self._by_hash.get(hash_token(values[0].removeprefix(TOKEN_PREFIX)))
        if member is None:
            raise CallRefused(_Code.UNAUTHENTICATED, "this server does not know these credentials")
        if member.revoked_at is not None:
            refusal = CallRefused(_Code.UNAUTHENTICATED, f"{member.name}'s credentials are revoked")
            raise self._turned_away(member, refusal)
        return member

    @contextmanager
    def watching(self, member: Member | None, call: asyncio.Timeout) -> Iterator[None]:
        """Counts an open call, and makes `call` expire if its caller loses any access."""
        key = member.token_hash if member else ""
        calls = self._calls.setdefault(key, set())
        if member and len(calls) >= MAX_CALLS_PER_CREDENTIAL:
            raise Busy(f"{member.name} has {len(calls)} calls open", 1000)
        calls.add(call)
        try:
            yield
        finally:
            calls.remove(call)
            if not calls:
                del self._calls[key]

    def sign_passes_with(self, own_token: str) -> None:
        """Passes then outlive a restart, and cannot be made from a copy of the register."""
        self._pass_key = own_token.encode()

    def dashboard_pass(self, operator: Member) -> str:
        """Allows only reading the HTTP port, so that no operator's token lies in a browser."""
        return hmac.new(self._pass_key, operator.token_hash.encode(), "sha256").hexdigest()

    def may_view(self, token: str) -> bool:
        """Whether an HTTP request with this token or pass may see what names sites."""
        self.refresh()
        if self._damaged or not self.needs_token:
            return not self._damaged
        given = hash_token(token)
        return any(
            given in (member.token_hash, hash_token(self.dashboard_pass(member)))
            for member in self._by_name.values()
            if member.role == "operator" and member.revoked_at is None
        )

    def admit(self, context: Any, caller: Caller) -> Site:
        if (member := self.identify(context)) is None:
            try:
                client_id = check_name("client id", caller.client_id)
            except ConfigError as error:
                raise malformed(str(error)) from None
            run = self._choose_run(caller.run, list(self._host.runs))
            return Site(run, client_id, (run.embedding.roster or {}).get(client_id))
        try:
            return self._admit_member(member, caller)
        except CallRefused as refusal:
            raise self._turned_away(member, refusal) from None

    def _admit_member(self, member: Member, caller: Caller) -> Site:
        if caller.client_id not in ("", member.name):
            raise CallRefused(
                _Code.PERMISSION_DENIED,
                f"these credentials are {member.name}'s, not {caller.client_id[:40]!r}'s",
            )
        if caller.run and not member.may_join(caller.run):
            raise CallRefused(
                _Code.PERMISSION_DENIED, f"{member.name} is not enrolled in run {caller.run[:40]!r}"
            )
        open_to_it = [name for name in self._host.runs if member.may_join(name)]
        wanted = [caller.run] if caller.run else member.runs
        if member.runs and wanted and not any(name in open_to_it for name in wanted):
            raise CallRefused(_Code.UNAVAILABLE, f"run {wanted[0]} has not been started yet")
        return Site(self._choose_run(caller.run, open_to_it), member.name, member.examples)

    def _choose_run(self, name: str, choices: list[str]) -> Run:
        """No message names a run that is closed to the caller."""
        if not choices:
            raise CallRefused(_Code.UNAVAILABLE, "the server has no run yet")
        if not name and len(choices) > 1:
            raise malformed(f"name one of the server's runs: {', '.join(sorted(choices))}")
        if name and name not in choices:
            raise CallRefused(_Code.NOT_FOUND, str(unknown_choice("run", name[:128], choices)))
        return self._host.runs[name or choices[0]]
