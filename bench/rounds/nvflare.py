"""NVFlare as it is deployed: provisioned kits, a server, clients, and a job that an admin submits.

Its connections are plaintext, its logs are quiet, and its polls are short. The server has
fedserve's allocator settings. It is a parent and a job's process, and both are counted.
"""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection as Pipe
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from bench.machine import installed_version
from bench.rounds.contender import Contender
from bench.rounds.ours import site_name
from bench.rounds.processes import (
    CHECKOUT,
    PATIENCE_SECONDS,
    Remote,
    family,
    free_address,
    kill_family,
    wait_until_listening,
)
from bench.rounds.workload import Floats32, Workload, update_blocks
from fedserve.errors import FedserveError

_POLL_SECONDS = 0.05  # by default, sites wait 2 s before they ask for the next task
_CHUNK_BYTES = 1 << 30  # by default 2 MiB, and each costs a round trip
_ADMIN = "admin@example.org"
_FILTERS = "nvflare.app_opt.pt.quantization"
_SUBMIT = """
import sys, time
from nvflare.fuel.flare_api.flare_api import new_secure_session
admin, kit, job, sites = sys.argv[1:]
session = new_secure_session(admin, kit, timeout=60)
while len(session.get_system_info().client_info) < int(sites):
    time.sleep(0.2)
session.submit_job(job)
session.close()
"""


def _write(path: Path, content: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def _project(port: int, n: int) -> dict[str, Any]:
    server: dict[str, Any] = {
        "name": "localhost",
        "type": "server",
        "fed_learn_port": port,
        "admin_port": port,
    }
    sites = [{"name": site_name(site), "type": "client"} for site in range(n)]
    admin = {"name": _ADMIN, "type": "admin", "role": "project_admin"}
    builders = {
        "workspace.WorkspaceBuilder": {},
        "static_file.StaticFileBuilder": {"config_folder": "config"},
        "cert.CertBuilder": {},
    }
    return {
        "api_version": 3,
        "name": "bench",
        "connection_security": "clear",
        "participants": [{**each, "org": "bench"} for each in (server, *sites, admin)],
        "builders": [{"path": f"nvflare.lighter.impl.{k}", "args": v} for k, v in builders.items()],
    }


def _write_job(folder: Path, workload: Workload, bench_port: int, float16: bool) -> None:
    def filters(path: str, **arguments: Any) -> list[Any]:
        chain = [{"path": f"{_FILTERS}.{path}", "args": arguments}]
        return [{"tasks": ["train"], "filters": chain}] if float16 else []

    sending = filters("quantizer.ModelQuantizer", quantization_type="float16")
    receiving = filters("dequantizer.ModelDequantizer")
    options = {"d": workload.d, "tensors": workload.tensors, "num_clients": workload.n}
    options |= {"num_rounds": 1_000_000, "memory_gc_rounds": 0}
    workflow = {
        "id": "fedavg",
        "path": "bench.rounds.nvflare_job.UnsavedFedAvg",
        "args": {**options, "task_check_period": _POLL_SECONDS},
    }
    site = {"path": "bench.rounds.nvflare_job.Site", "args": {"bench_port": bench_port}}
    server = {
        "server": {"task_request_interval": _POLL_SECONDS},
        "workflows": [workflow],
        "task_data_filters": sending,
        "task_result_filters": receiving,
    }
    client = {
        "executors": [{"tasks": ["train"], "executor": site}],
        "task_data_filters": receiving,
        "task_result_filters": sending,
    }
    for side, config in ("server", server), ("client", client):
        path = folder / "app" / "config" / f"config_fed_{side}.json"
        _write(
            path,
            {
                "format_version": 2,
                "np_download_chunk_size": _CHUNK_BYTES,
                "components": [],
                **config,
            },
        )
    meta = {"name": "bench", "deploy_map": {"app": ["@ALL"]}, "min_clients": workload.n}
    _write(folder / "meta.json", meta)


class NvFlare(Contender):
    """It has no robust rules, so it always runs FedAvg."""

    role = "peer"

    def __init__(self, workload: Workload, folder: Path, float16: bool = False) -> None:
        super().__init__(workload)
        self.name = f"NVFlare {installed_version('nvflare')} FedAvg" + ", float16" * float16
        self._folder, self._float16 = folder, float16

    def step(self) -> Any:
        return update_blocks(range(self.workload.n)).mean(axis=0)

    def allowed_error(self, expected: Floats32) -> float:
        """In float16, whole weights are rounded on the way up and again on the way down."""
        largest = np.abs(expected).max() + np.abs(update_blocks(range(self.workload.n))).max()
        roundings = (2 * self.played + 1) * self._float16
        return super().allowed_error(expected) + roundings * float(largest) * 2**-11

    def processes(self, server: int) -> list[int]:
        return family(server)

    def idle_bytes(self) -> int:
        """With next to no model. Its job's process exists only once there is a site."""
        with NvFlare(Workload("fedavg", 1, 100), self._folder, self._float16) as idle:
            idle.note_figures()
        return idle.peak_bytes

    def start_server(self, stack: ExitStack, workload: Workload) -> int:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._home = Path(stack.enter_context(TemporaryDirectory(dir=self._folder))).resolve()
        self.address = free_address()
        _write(self._home / "project.yml", _project(int(self.address.split(":")[1]), workload.n))
        self._run(stack, "-m", "nvflare.lighter.provision", "-p", "project.yml", "-w", "kits")
        self._kits = self._home / "kits" / "bench" / "prod_00"
        # Python imports this in the server's parent, and in the job's process that it starts.
        (self._kits / "localhost" / "sitecustomize.py").write_text(
            "from fedserve.server.allocator import keep_freed_memory\nkeep_freed_memory()\n"
        )
        server = self._start_kit(stack, "localhost", "server")
        wait_until_listening(self.address, lambda: None if server.poll() is None else self._log())
        return server.pid

    def start_clients(self, stack: ExitStack) -> Sequence[Remote]:
        for site in range(self.workload.n):
            path = self._kits / site_name(site) / "startup" / "fed_client.json"
            config = json.loads(path.read_text())
            config["servers"][0]["service"]["target"] = self.address_for(site)
            _write(path, config)
            self._start_kit(stack, site_name(site), "client")
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        _write_job(self._home / "job", self.workload, listener.getsockname()[1], self._float16)
        self._run(
            stack, "-c", _SUBMIT, _ADMIN, self._kits / _ADMIN, self._home / "job", self.workload.n
        )
        listener.settimeout(PATIENCE_SECONDS)
        try:
            pipes = [Pipe(listener.accept()[0].detach()) for _ in range(self.workload.n)]
        except TimeoutError:
            raise FedserveError(f"NVFlare's job did not start: {self._log()}") from None
        return [Remote("of an NVFlare site", stack.enter_context(pipe)) for pipe in pipes]

    def _start_kit(self, stack: ExitStack, name: str, side: str) -> subprocess.Popen[bytes]:
        """As the kit's own start script would, but with nothing kept outside our folder."""
        kit = self._kits / name
        text = (kit / "local" / "resources.json.default").read_text()
        resources = json.loads(text.replace("/tmp/nvflare", str(kit)))
        resources["class_allow_list"] += ["bench.rounds.nvflare_job.", f"{_FILTERS}."]
        _write(kit / "local" / "resources.json", resources)
        return self._start(
            stack,
            *("-m", f"nvflare.private.fed.app.{side}.{side}_train", "-m", kit),
            *("-s", f"fed_{side}.json", "--set", "secure_train=true", f"uid={name}"),
            *("org=bench", "config_folder=config"),
            imports_from=kit,
        )

    def _start(
        self, stack: ExitStack, *arguments: object, imports_from: Path = CHECKOUT
    ) -> subprocess.Popen[bytes]:
        paths = os.pathsep.join(map(str, (imports_from, CHECKOUT)))
        settings = {"HOME": str(self._home), "PYTHONPATH": paths, "FL_LOG_LEVEL": "ERROR"}
        with (self._home / "log").open("a") as log:
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=self._home,
                env=os.environ | settings,
                stdout=log,
                stderr=log,
            )
        stack.enter_context(process)
        stack.callback(kill_family, process)
        return process

    def _run(self, stack: ExitStack, *arguments: object) -> None:
        with suppress(subprocess.TimeoutExpired):
            if self._start(stack, *arguments).wait(PATIENCE_SECONDS) == 0:
                return
        raise FedserveError(f"NVFlare could not be set up: {self._log()}")

    def _log(self) -> str:
        return (self._home / "log").read_text()[-3000:].strip() or "it logged nothing"
