"""Finds a data set's files, packed or unpacked, and parses them once."""

import bz2
import gzip
import hashlib
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import xxhash

from fedserve.errors import DataError
from fedserve.tasks.cache import Arrays, cached

DEFAULT_FOLDER = Path("data")
MAX_FILE_BYTES = 2 << 30

Files = Iterator[tuple[PurePath, bytes]]
_Openers = Mapping[PurePath, Callable[[], Any]]
_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)


@dataclass(frozen=True)
class Source:
    task: str
    archives: tuple[str, ...]
    """Patterns for the names under which the data set is distributed."""
    select: Callable[[list[PurePath]], list[PurePath]]
    """Picks the files to parse from those of a folder or an archive."""
    parse: Callable[[Files], Arrays]
    """Raises `DataError`. Files come in no particular order."""
    fetch: str
    """Where the data set can be had."""

    def load(self, data_dir: Path) -> Arrays:
        """`data_dir` is an archive, a data file, or a folder with either in or below it."""
        path = data_dir.expanduser()
        try:
            if (path / self.task).is_dir():
                path /= self.task
            return self._from_folder(path) if path.is_dir() else self._from_file(path)
        except FileNotFoundError:
            problem = f"no {self.task} data in {path}"
        except DataError as error:
            problem = f"{path}: {error}"
        except _DAMAGE as error:
            problem = f"cannot read {path} ({' '.join(str(error).split())})"
        raise DataError(
            f"{problem}; fetch {self.fetch} into {DEFAULT_FOLDER / self.task}, "
            "or name its place as data_dir"
        )

    def _from_folder(self, folder: Path) -> Arrays:
        found = (path for depth in range(4) for path in folder.glob("*/" * depth + "*"))
        names = self._chosen(path.relative_to(folder) for path in found if path.is_file())
        if names:
            files = {name: partial((folder / name).open, "rb") for name in sorted(names)}
            key = digest({str(name): folder / name for name in files})
            return cached(self.task, key, lambda: self.parse(_contents(files)))
        for pattern in self.archives:
            for archive in sorted(folder.glob(pattern)):
                return self._from_file(archive)
        raise FileNotFoundError

    def _from_file(self, path: Path) -> Arrays:
        return cached(self.task, digest({path.name: path}), lambda: self._parse_file(path))

    def _parse_file(self, path: Path) -> Arrays:
        with ExitStack() as stack:
            files: _Openers
            if path.suffix.lower() == ".zip":
                zipped = stack.enter_context(zipfile.ZipFile(path))
                files = {PurePath(n): partial(zipped.open, n) for n in zipped.namelist()}
            elif {".tar", ".tgz"} & {suffix.lower() for suffix in path.suffixes}:
                tar = stack.enter_context(tarfile.open(path))
                files = {PurePath(m.name): partial(tar.extractfile, m) for m in tar if m.isfile()}
                while tar.fileobj.read(1 << 20):  # the checksum lies after the last member
                    pass
            elif decompress := _DECOMPRESSORS.get(path.suffix.lower()):
                files = {PurePath(path.stem): partial(decompress, path)}
            else:
                files = {PurePath(path.name): partial(path.open, "rb")}
            if not (names := set(self._chosen(files))):
                raise FileNotFoundError
            return self.parse(_contents({n: files[n] for n in files if n in names}))

    def _chosen(self, names: Iterable[PurePath]) -> list[PurePath]:
        return self.select([name for name in names if not is_hidden(name)])


def _contents(files: _Openers) -> Files:
    for name, open_file in files.items():
        with open_file() as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise DataError(f"{name} is larger than the limit of 2 GiB a file")
        yield name, content


def is_hidden(name: PurePath) -> bool:
    """Such as the `._name` companions and `.DS_Store` files that macOS leaves."""
    return any(part.startswith(".") for part in name.parts)


def digest(files: Mapping[str, Path]) -> str:
    """Changes with any name or content."""
    total = xxhash.xxh3_128()
    for name, path in files.items():
        with path.open("rb") as file:
            content = hashlib.file_digest(file, xxhash.xxh3_128)
        total.update(f"{name!a}{content.hexdigest()}".encode())
    return total.hexdigest()


def expected_files(files: Files, expected: Iterable[str]) -> dict[str, bytes]:
    """Each expected file's content, by its name in lower case."""
    found: dict[str, bytes] = {}
    for path, content in files:
        if found.setdefault(path.name.lower(), content) != content:
            raise DataError(f"there are two different files called {path.name}")
    if missing := [name for name in expected if name not in found]:
        raise DataError(f"{missing[0]} is missing")
    return {name: found[name] for name in expected}
