"""Every operation that changes the disk. Tests replace it to inject faults and lose power."""

import sqlite3
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import save_file

from fedserve import files


class Disk:
    def write(
        self, path: Path, arrays: Mapping[str, NDArray[Any]], metadata: dict[str, str]
    ) -> None:
        contiguous = {name: np.require(array, requirements="C") for name, array in arrays.items()}
        try:
            save_file(contiguous, path, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error

    def sync(self, path: Path) -> None:
        """For a file or a directory."""
        files.sync(path)

    def rename(self, source: Path, target: Path) -> None:
        source.replace(target)

    def remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)

    def commit(self, database: sqlite3.Connection) -> None:
        database.execute("COMMIT")
