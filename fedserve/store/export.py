"""Writes a committed model as a plain safetensors file."""

import os
from pathlib import Path

from fedserve.errors import ConfigError
from fedserve.store.disk import Disk
from fedserve.store.reader import RunReader


def export_model(folder: Path, target: Path, number: int | None) -> int:
    """Returns the model's round. Tied tensors appear under each name, for `load_state_dict`."""
    if target.is_dir() or not target.parent.is_dir():
        raise ConfigError(f"cannot write {target}: give a file name in a folder that exists")
    with RunReader(folder) as stored:
        number, state = stored.kept_model(number)
    disk, draft = Disk(), target.with_name(f".{target.name}.{os.getpid()}")
    try:
        disk.write(draft, state.tensors(), {"format": "pt", "fedserve_round": str(number)})
        disk.sync(draft)
        disk.rename(draft, target)
    finally:
        disk.remove(draft)
    return number
