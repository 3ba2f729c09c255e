"""Lets sites and operators in, and shuts them out. A running server notices by itself."""

import secrets
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedserve.access.certificates import ServerCertificate, load_certificate
from fedserve.access.files import operator_path, write_private
from fedserve.access.members import Member, Role, editing_members, hash_token, register_path
from fedserve.errors import ConfigError, StateError, unknown_choice
from fedserve.names import check_name
from fedserve.wire.addresses import is_loopback, split_address
from fedserve.wire.credentials import Credentials

OWN_OPERATOR = "operator"
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "[::]": "localhost"}


def public_address(listen: str, certificate: ServerCertificate | None) -> str:
    """What sites dial, unless the operator knows of a proxy or a forwarded port."""
    if certificate is None:
        return listen
    host, port = certificate.hosts[0], split_address(listen)[1]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def enrol(
    state_dir: Path,
    names: Sequence[str],
    address: str,
    out: Path,
    *,
    runs: Sequence[str] | None,
    examples: int | None = None,
    role: Role = "site",
) -> list[Path]:
    """Enrols all of `names` or none, and writes each one's credentials to `out/NAME.json`."""
    scope = _checked_scope(runs)
    files = [out / f"{check_name(f'{role} name', name)}.json" for name in names]
    authority = _authority_for(state_dir, address)
    with ExitStack() as on_error:
        with editing_members(state_dir) as members:
            _check_free(members, names)
            for name, file in zip(names, files, strict=True):
                if file.exists() and name not in members:
                    raise ConfigError(f"{file} exists already; move it, or choose another --out")
            out.mkdir(mode=0o700, parents=True, exist_ok=True)
            for name, file in zip(names, files, strict=True):
                token = _new_token()
                members[name] = Member(name, role, hash_token(token), scope, examples, time.time())
                write_private(file, Credentials(name, address, token, authority).to_json().encode())
                on_error.callback(file.unlink)
        on_error.pop_all()
    return files


def _new_token() -> str:
    return f"fedserve_{secrets.token_urlsafe(32)}"


def _checked_scope(runs: Sequence[str] | None) -> list[str] | None:
    return None if runs is None else sorted({check_name("run name", run) for run in runs})


def _authority_for(state_dir: Path, address: str) -> str:
    host, _ = split_address(address)
    if (certificate := load_certificate(state_dir)) is None:
        if not is_loopback(host):
            raise ConfigError("sites on other machines need TLS: run `fedserve certify HOST` first")
        return ""
    if host.strip("[]").lower() not in certificate.hosts:
        raise ConfigError(
            f"the certificate does not name {host}; "
            f"run `fedserve certify {certificate.hosts[0]} {host}` first"
        )
    return certificate.authority


def _check_free(members: dict[str, Member], names: Sequence[str]) -> None:
    """Names that differ only in letter case would be mistaken for each other."""
    spellings, given = {name.lower(): name for name in members}, set()
    for name in names:
        if name.lower() == OWN_OPERATOR:
            raise ConfigError(f"the name {name!r} is kept for the server's own credentials")
        if name.lower() in given:
            raise ConfigError(f"{name} is named twice")
        given.add(name.lower())
        if spellings.get(name.lower(), name) != name:
            raise ConfigError(f"{name} is too like the enrolled {spellings[name.lower()]}")
        if name in members and members[name].revoked_at is None:
            raise ConfigError(f"{name} is enrolled already; for a new token, revoke it first")


def revoke(state_dir: Path, name: str) -> None:
    """The entry stays, so that revoking the last site does not open the server to anyone."""
    with editing_members(_with_register(state_dir)) as members:
        member = _find(members, name)
        members[name] = replace(member, revoked_at=member.revoked_at or time.time())


def amend(state_dir: Path, name: str, **changes: Any) -> Member:
    """Changes a site's `runs` or `examples`. Its credentials file stays as it is."""
    if "runs" in changes:
        changes["runs"] = _checked_scope(changes["runs"])
    with editing_members(_with_register(state_dir)) as members:
        member = _find(members, name)
        if member.role != "site" or member.revoked_at:
            raise ConfigError(f"{name} is not an enrolled site")
        members[name] = replace(member, **changes)
    return members[name]


def _with_register(state_dir: Path) -> Path:
    if not register_path(state_dir).exists():
        raise StateError(f"nobody is enrolled in {state_dir}; is it the server's state_dir?")
    return state_dir


def _find(members: dict[str, Member], name: str) -> Member:
    if name not in members:
        raise unknown_choice("site", name[:128], members)
    return members[name]


def write_own_operator(state_dir: Path, listen: str, certificate: ServerCertificate | None) -> str:
    """Says where the server is now. Returns the token, which lasts until revoked or deleted."""
    path, earlier = operator_path(state_dir), None
    with suppress(ConfigError):
        earlier = Credentials.load(path)
    token = earlier.token if earlier else ""
    with editing_members(state_dir) as members:
        known = members.get(OWN_OPERATOR)
        if not known or known.revoked_at or known.token_hash != hash_token(token):
            token = _new_token()
            members[OWN_OPERATOR] = Member(
                OWN_OPERATOR, "operator", hash_token(token), None, None, time.time()
            )
    host, port = split_address(listen)
    credentials = Credentials(
        OWN_OPERATOR,
        public_address(listen, certificate),
        token,
        certificate.authority if certificate else "",
        f"{_WILDCARDS.get(host, host)}:{port}",
    )
    if credentials != earlier:  # the disk may be full
        write_private(path, credentials.to_json().encode())
    return token
