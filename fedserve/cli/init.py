"""`fedserve init`."""

from pathlib import Path
from typing import Annotated

import typer

from fedserve.errors import ConfigError

_STARTER = Path(__file__).with_name("starter")
_FILES = ("fedserve.toml", "my_task.py", "client.py")


def init(
    folder: Annotated[Path, typer.Argument(help="Where to write the files.")] = Path(),
    port: Annotated[int, typer.Option(min=1, max=65535, help="The server's port.")] = 7040,
) -> None:
    """Write a commented config, a task and a client that run as they are.

    Example: fedserve init my-federation
    """
    if existing := [name for name in _FILES if (folder / name).exists()]:
        raise ConfigError(f"{folder / existing[0]} exists already; pick another folder")
    folder.mkdir(parents=True, exist_ok=True)
    for name in _FILES:
        text = (_STARTER / name).read_text(encoding="utf-8")
        (folder / name).write_text(text.replace(":7040", f":{port}"), encoding="utf-8")
    typer.echo(
        f"wrote {', '.join(_FILES)} to {folder.resolve()}\n"
        "There, each in a terminal of its own:\n"
        "  fedserve serve fedserve.toml\n"
        + "\n".join(f"  python client.py site-{letter}" for letter in "abc")
    )
