"""Files that only their owner can read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedserve.errors import StateError
from fedserve.files import lock_exclusively, replacing, require_posix


def access_folder(state_dir: Path) -> Path:
    return state_dir / "access"


def operator_path(state_dir: Path) -> Path:
    return state_dir / "operator.json"


@contextmanager
def changing(state_dir: Path) -> Iterator[None]:
    """Takes turns with every other process that changes the access folder."""
    require_posix()
    state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = access_folder(state_dir)
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.stat().st_uid != os.geteuid():  # the server could not read what we wrote
        raise StateError(f"{folder} belongs to another user; run this command as that user")
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        lock_exclusively(descriptor)
        yield
    finally:
        os.close(descriptor)


def write_private(path: Path, content: bytes) -> None:
    """Replaces `path` whole and durably: a revocation must survive a power cut."""
    with replacing(path, private=True) as draft:
        draft.write_bytes(content)
