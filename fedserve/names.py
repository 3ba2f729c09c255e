"""What a client id or a run name may look like. Both end up in logs, pages, paths and CSV."""

import re

from fedserve.errors import ConfigError

MAX_NAME_LENGTH = 128
_NAME = re.compile(r"[^\W_][\w.@-]*")


def check_name(kind: str, name: str) -> str:
    if (
        not isinstance(name, str)
        or len(name.encode()) > MAX_NAME_LENGTH
        or not _NAME.fullmatch(name)
    ):
        raise ConfigError(
            f"{kind} {str(name)[:40]!r} is not allowed: use up to {MAX_NAME_LENGTH} letters, "
            "digits and the marks . _ - @, starting with a letter or digit"
        )
    return name


def one_line(text: str, limit: int = 500) -> str:
    """Someone else's text, shortened and with control characters spelt out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:limit])
