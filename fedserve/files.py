"""Writes that survive a power cut, and that nobody sees half done."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from fedserve.errors import ConfigError


def require_posix() -> None:
    if sys.platform == "win32":
        raise ConfigError(
            "a server and its state directory need Linux, macOS or WSL; "
            "on Windows, run a site, or an operator's commands with --credentials"
        )


def lock_exclusively(descriptor: int, wait: bool = True) -> None:
    import fcntl  # which Windows lacks

    fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def sync(path: Path) -> None:
    """For a file or a folder."""
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        if sys.platform == "darwin":  # whose fsync leaves the data in the drive's cache
            import fcntl

            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        else:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_writable(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise ConfigError(f"cannot write {path}: give a file name in a folder that exists")
    if path.exists() and not path.is_file():
        raise ConfigError(f"cannot write {path}: it is not a regular file")


@contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Yields a draft to write, which takes the place of `path` if the block succeeds."""
    check_writable(path)
    with TemporaryDirectory(prefix=".fedserve-", dir=path.parent) as scratch:
        draft = Path(scratch) / path.name
        draft.touch(0o600 if private else 0o666)
        mode = draft.stat().st_mode  # safetensors ignores the umask
        yield draft
        draft.chmod(mode)
        sync(draft)
        draft.replace(path)
    if sys.platform != "win32":  # which cannot open a folder
        sync(path.parent)


def fingerprint(path: Path) -> tuple[int, int, int] | None:
    """Changes whenever the file does. None if it is absent or out of reach."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size
