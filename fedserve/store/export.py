"""Writes a committed model as a plain safetensors file."""

from pathlib import Path
from tempfile import TemporaryDirectory

from fedserve.errors import ConfigError
from fedserve.store.disk import Disk
from fedserve.store.reader import RunReader


def export_model(folder: Path, target: Path, number: int | None) -> int:
    """Returns the model's round. Tied tensors appear under each name, for `load_state_dict`."""
    if target.is_dir() or not target.parent.is_dir():
        raise ConfigError(f"cannot write {target}: give a file name in a folder that exists")
    if target.parent.resolve().is_relative_to(folder.resolve().parent):
        raise ConfigError(f"cannot write {target}: that folder is the server's own")
    if target.exists() and not target.is_file():
        raise ConfigError(f"cannot write {target}: it is not a regular file")
    with RunReader(folder) as stored:
        number, state = stored.kept_model(number)
    disk = Disk()
    with TemporaryDirectory(prefix=".fedserve-", dir=target.parent) as scratch:
        draft = Path(scratch) / target.name
        draft.touch()
        usual_mode = draft.stat().st_mode  # safetensors ignores the umask
        disk.write(draft, state.tensors(), {"format": "pt", "fedserve_round": str(number)})
        draft.chmod(usual_mode)
        disk.sync(draft)
        disk.rename(draft, target)
    disk.sync(target.parent)
    return number
