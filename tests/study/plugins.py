"""A user's task whose run a test can end or hold at a known point."""

import os
import time
from pathlib import Path

from tests.lab import plugins


def make_task(seed, gate: Path):
    """Crashes if the file `gate` says so; else signs in, and waits while it says hold."""
    if gate.read_text() == "crash":
        os._exit(9)
    (gate.parent / f"started-{os.getppid()}").touch()
    for _ in range(2400):
        if gate.read_text() != "hold":
            break
        time.sleep(0.1)
    return plugins.make_task(seed)
