"""The register of enrolled sites and operators. It holds only hashes of their tokens."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fedserve.access.files import access_folder, changing, write_private
from fedserve.errors import StateError

FORMAT_VERSION = 1
Role = Literal["site", "operator"]


@dataclass(frozen=True)
class Member:
    name: str
    role: Role
    token_hash: str
    runs: list[str] | None
    """The runs that a site may join. None: all of them."""
    examples: int | None
    """How many examples the operator vouches for."""
    enrolled_at: float
    revoked_at: float | None = None

    def may_join(self, run: str) -> bool:
        return (
            self.role == "site"
            and self.revoked_at is None
            and (self.runs is None or run in self.runs)
        )


def hash_token(token: str) -> str:
    """A token is 256 random bits, so a slow or salted hash would add nothing."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def register_path(state_dir: Path) -> Path:
    return access_folder(state_dir) / "members.json"


def read_members(state_dir: Path) -> dict[str, Member]:
    path = register_path(state_dir)
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] != FORMAT_VERSION:
            raise StateError(f"{path} is not in format {FORMAT_VERSION}: upgrade fedserve")
        return {fields["name"]: Member(**fields) for fields in stored["members"]}
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise StateError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise StateError(f"{path} is damaged; restore it from a backup") from None


@contextmanager
def editing_members(state_dir: Path) -> Iterator[dict[str, Member]]:
    """The register by name. Changes are stored if the block succeeds."""
    with changing(state_dir):
        before = read_members(state_dir)
        members = dict(before)
        yield members
        if members != before:
            stored = {"version": FORMAT_VERSION, "members": list(map(vars, members.values()))}
            write_private(register_path(state_dir), json.dumps(stored).encode())
