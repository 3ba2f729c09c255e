"""Keeps arrays that are slow to compute in the user's cache folder."""

import logging
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pooch
from numpy.typing import NDArray

from fedserve.files import replacing

log = logging.getLogger("fedserve")

Arrays = dict[str, NDArray[Any]]

VERSION = 1
"""Raise it whenever the same input should give other arrays."""


def cached(kind: str, key: str, compute: Callable[[], Arrays]) -> Arrays:
    """`key` is a digest of all that `compute` reads. A damaged entry is computed again."""
    path = Path(pooch.os_cache("fedserve")) / f"arrays-v{VERSION}" / kind / f"{key}.npz"
    with (
        suppress(OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile),
        path.open("rb") as file,
        np.load(file) as stored,  # the zip format checks each array's CRC
    ):
        return dict(stored)
    arrays = compute()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # the data may be private
        with replacing(path) as draft:
            np.savez(draft, **arrays)  # type: ignore[arg-type]
    except OSError as error:
        log.warning("cannot cache %s data in %s: %s", kind, path.parent, error.strerror)
    return arrays
