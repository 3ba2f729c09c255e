"""Which server a command means: one on this machine, or one that credentials lead to."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedserve.errors import ConfigError, StateError

if TYPE_CHECKING:
    from fedserve.client.operator import OperatorClient
    from fedserve.config import Config

DEFAULT_CONFIG, DEFAULT_STATE = Path("fedserve.toml"), Path("state")
_WHERE = f"The server's config file or state directory. Default: {DEFAULT_CONFIG}, else state."

PlaceArgument = Annotated[
    Path | None, typer.Argument(metavar="[CONFIG_OR_STATE]", help=_WHERE, show_default=False)
]
PlaceOption = Annotated[
    Path | None, typer.Option("--config", "--state", "-c", envvar="FEDSERVE_CONFIG", help=_WHERE)
]
CredentialsOption = Annotated[
    Path | None, typer.Option("--credentials", help="An operator's file, for a remote server.")
]
AddressOption = Annotated[
    str | None, typer.Option("--address", metavar="HOST:PORT", help="Overrides the file's address.")
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
RunOption = Annotated[str | None, typer.Option("--run", help="Needed if there are several runs.")]


@dataclass(frozen=True)
class Place:
    state_dir: Path
    config: "Config | None" = None
    task_folder: Path = Path()
    """Where a task's module may lie: beside the config file."""

    @property
    def listen(self) -> str:
        """Where the server will listen, as far as this place tells."""
        from fedserve.access.files import operator_path
        from fedserve.config import ServerConfig
        from fedserve.wire.credentials import Credentials

        if self.config and not self.config.server.listen.endswith(":0"):
            return self.config.server.listen
        if (file := operator_path(self.state_dir)).exists():
            return Credentials.load(file).local_address
        if self.config:
            raise ConfigError("the server's port is not known yet; set one in `listen`")
        return ServerConfig().listen


def locate(given: Path | None) -> Place:
    path = given or (DEFAULT_CONFIG if DEFAULT_CONFIG.is_file() else DEFAULT_STATE)
    if not (path.is_file() or path.suffix.lower() == ".toml"):
        return Place(path, task_folder=path.resolve().parent)
    from fedserve.config import load_config

    config = load_config(path)
    return Place(config.server.state_dir, config, path.resolve().parent)


def connect(place: Path | None, credentials: Path | None, address: str | None) -> "OperatorClient":
    from fedserve.access.files import operator_path
    from fedserve.client.channel import Channel
    from fedserve.client.operator import OperatorClient
    from fedserve.wire.credentials import Credentials

    if credentials:
        given = Credentials.load(credentials)
        return OperatorClient(Channel(address or given.address, given))
    state_dir = locate(place).state_dir
    if not (file := operator_path(state_dir)).exists():
        raise StateError(
            f"no server has run in {state_dir}; name its config file or state directory, "
            "or give --credentials"
        )
    own = Credentials.load(file)
    # Every certificate names localhost, whichever address the server listens on.
    return OperatorClient(Channel(address or own.local_address, own, server_name="localhost"))
