"""Writes a committed model as a plain safetensors file."""

from pathlib import Path

from fedserve.errors import ConfigError
from fedserve.files import replacing
from fedserve.store.disk import Disk
from fedserve.store.reader import RunReader


def export_model(folder: Path, target: Path, number: int | None) -> int:
    """Returns the model's round. Tied tensors appear under each name, for `load_state_dict`."""
    if target.parent.resolve().is_relative_to(folder.resolve().parent):
        raise ConfigError(f"cannot write {target}: that folder is the server's own")
    with replacing(target) as draft:
        with RunReader(folder) as stored:
            number, state = stored.kept_model(number)
        Disk().write(draft, state.tensors(), {"format": "pt", "fedserve_round": str(number)})
    return number
