"""The one file that a site or an operator needs in order to reach a server."""

import json
from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import Self

from fedserve.errors import ConfigError

FORMAT_VERSION = 1
TOKEN_KEY, TOKEN_PREFIX = "authorization", "Bearer "
MAX_FILE_BYTES = 4 << 20  # room for a whole bundle of CAs
_VERSION_KEY = "fedserve_credentials"


@dataclass(frozen=True)
class Credentials:
    name: str
    address: str
    token: str = field(repr=False)
    ca: str = field(default="", repr=False)
    """The PEM certificate of the server's authority. Empty if it speaks plaintext on loopback."""
    local_address: str = ""
    """In the server's own operator file: where that machine reaches it."""

    def to_json(self) -> str:
        given = {key: value for key, value in asdict(self).items() if value}
        return json.dumps({_VERSION_KEY: FORMAT_VERSION, **given}, indent=2) + "\n"

    @classmethod
    def load(cls, file: str | PathLike[str]) -> Self:
        """No error quotes the file, which holds a secret."""
        path = Path(file).expanduser()
        damaged = ConfigError(f"{path} is not a credentials file as `fedserve enrol` writes them")
        try:
            with path.open("rb") as stream:
                content = stream.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"cannot read credentials {path}: {error.strerror}") from None
        if len(content) > MAX_FILE_BYTES:
            raise ConfigError(f"{damaged}: it is larger than {MAX_FILE_BYTES >> 20} MiB")
        try:
            fields = json.loads(content)
            version = fields.pop(_VERSION_KEY)
            if version == FORMAT_VERSION:
                loaded = cls(**fields)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise damaged from None
        if version != FORMAT_VERSION:
            raise ConfigError(f"{path} is not in format {FORMAT_VERSION}: upgrade fedserve")
        if not all(isinstance(value, str) for value in fields.values()):
            raise damaged
        if not (loaded.token.isascii() and loaded.token.isprintable()):
            raise damaged
        return loaded
