"""`fedserve serve`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fedserve.cli.place import DEFAULT_CONFIG

LogFormat = StrEnum("LogFormat", ["text", "json"])
LogLevel = StrEnum("LogLevel", ["debug", "info", "warning", "error"])


def serve(
    config: Annotated[
        Path, typer.Argument(help="The TOML file with [server] and [run].")
    ] = DEFAULT_CONFIG,
    exit_when_done: Annotated[
        bool,
        typer.Option("--exit-when-done", help="Exit once every run is over and its sites know."),
    ] = False,
    log_format: Annotated[LogFormat, typer.Option(case_sensitive=False)] = LogFormat.text,
    log_level: Annotated[LogLevel, typer.Option(case_sensitive=False)] = LogLevel.info,
) -> None:
    """Run the server until SIGTERM or Ctrl-C. The same command resumes after a crash.

    Under torchrun, the first rank serves, and every rank holds a share of the updates.

    Example: fedserve serve fedserve.toml --log-format json
    """
    import asyncio
    import os
    import sys

    from fedserve.files import require_posix

    require_posix()

    from fedserve.config import load_config
    from fedserve.server.monitor.logs import configure_logging
    from fedserve.server.process import serve_until_signalled
    from fedserve.server.shards import other_ranks

    # PyTorch's threads spin by default, which makes validation crawl on cores that others use too.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    settings = load_config(config)
    sys.path.append(str(config.resolve().parent))  # a task's module may lie beside the config
    configure_logging(log_format is LogFormat.json, log_level)
    with other_ranks(settings.server) as ranks:
        asyncio.run(serve_until_signalled(settings, exit_when_done, ranks))
