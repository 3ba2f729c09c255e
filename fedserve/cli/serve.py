"""`fedserve serve`."""

from pathlib import Path
from typing import Annotated

import typer


def serve(
    config: Annotated[Path, typer.Argument(help="The TOML file with [server] and [run].")],
    exit_when_done: Annotated[
        bool, typer.Option("--exit-when-done", help="Exit once every run is over.")
    ] = False,
) -> None:
    """Run the server until SIGTERM or Ctrl-C. The same command resumes after a crash.

    Example: fedserve serve fedserve.toml
    """
    import asyncio
    import logging
    import sys

    from fedserve.config import load_config
    from fedserve.server.process import serve_until_signalled

    settings = load_config(config)
    sys.path.append(str(config.resolve().parent))  # a task's module may lie beside the config
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("fedserve").setLevel(logging.INFO)
    asyncio.run(serve_until_signalled(settings, exit_when_done))
