"""Accepted updates whose senders have left, and so could not send them again after a restart."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from fedserve.store.blobs import checksum, read_checked
from fedserve.store.database import FORMAT_VERSION
from fedserve.store.disk import Disk
from fedserve.tensors.state import Arrays


class HeldUpdates:
    """Files named by their checksums. Like the progress that lists them, they are not synced."""

    def __init__(self, run_folder: Path, disk: Disk) -> None:
        self._folder, self._disk = run_folder / "held", disk

    def write(self, arrays: Arrays) -> str:
        self._folder.mkdir(exist_ok=True)
        name = checksum(arrays)
        if not self._path(name).exists():  # two clients may send the same values
            self._disk.write(self._path(name), arrays, {"fedserve_format": f"{FORMAT_VERSION}"})
        return name

    def read(self, name: str) -> Arrays:
        return read_checked(self._path(name), name)

    def keep_only(self, names: Collection[str]) -> None:
        for path in self._folder.glob("*"):
            if path.stem not in names:
                with suppress(OSError):  # the next round tries again
                    self._disk.remove(path)

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.safetensors"
