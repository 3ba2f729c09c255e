"""The state directory as a whole: its lock and its runs."""

from pathlib import Path
from typing import IO

from fedserve.errors import ConfigError, StateError, unknown_choice
from fedserve.files import lock_exclusively, require_posix
from fedserve.names import check_name

DATABASE = "run.sqlite"


def lock(state_dir: Path) -> IO[bytes]:
    """Keeps other writers out until the returned file is closed, or the process ends."""
    require_posix()
    try:
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        file = (state_dir / "lock").open("ab")
    except OSError as error:
        raise StateError(f"cannot use {state_dir} as the state directory: {error}") from error
    try:
        lock_exclusively(file.fileno(), wait=False)
    except BlockingIOError:
        file.close()
        raise StateError(f"{state_dir} is in use by a running server; stop that first") from None
    return file


def run_folder(state_dir: Path, name: str) -> Path:
    return state_dir / "runs" / check_name("run name", name)


def run_names(state_dir: Path) -> list[str]:
    return sorted(path.parent.name for path in state_dir.glob(f"runs/*/{DATABASE}"))


def find_run(state_dir: Path, name: str | None) -> Path:
    """The folder of a stored run. The name may be left out if there is just one."""
    names = run_names(state_dir)
    if not names:
        raise StateError(f"{state_dir} holds no run; is it the server's state_dir?")
    if name is None and len(names) > 1:
        raise ConfigError(
            f"{state_dir} holds several runs; pick one with --run: {', '.join(names)}"
        )
    if name is not None and name not in names:
        raise unknown_choice("run", name, names)
    return run_folder(state_dir, name or names[0])
