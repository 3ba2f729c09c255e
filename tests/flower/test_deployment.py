"""The strategy under Flower's own SuperLink and SuperNodes, on loopback."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.server.harness import free_port, listening, wait_for

PROJECT = """
[project]
name = "robust"
version = "1.0.0"
description = ""
license = "Apache-2.0"
[tool.flwr.app]
publisher = "fedserve"
[tool.flwr.app.components]
serverapp = "app:server"
clientapp = "app:client"
[tool.flwr.app.config]
out = "{out}"
"""


def end(process):
    for member in [*process.children(recursive=True), process]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_a_deployed_flower_app_survives_nan_and_a_liar(tmp_path):
    app, home, out, port = tmp_path / "app", tmp_path / "home", tmp_path / "out.json", free_port()
    app.mkdir(), home.mkdir()
    shutil.copy(Path(__file__).with_name("app.py"), app)
    (app / "pyproject.toml").write_text(PROJECT.format(out=out))
    (home / "config.toml").write_text(
        '[superlink]\ndefault = "here"\n'
        f'[superlink.here]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    )
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"FLWR_HOME": str(home), "PATH": path}

    with ExitStack() as stack:

        def start(command, port):
            arguments = [*command.split(), "--insecure", "--host=127.0.0.1", f"--port={port}"]
            stack.callback(end, psutil.Popen(arguments, env=env))

        start("flower-superlink --disable-runtime-dependency-installation", port)
        wait_for(lambda: listening(port), 120)
        for index in range(4):
            node = f"flower-supernode --superlink=127.0.0.1:{port} --node-config=index={index}"
            start(node, free_port())
        subprocess.run(["flwr", "run", app, "here"], env=env, check=True, timeout=120)
        assert json.loads(wait_for(lambda: out.exists() and out.read_text(), 400)) == [2, 2]
