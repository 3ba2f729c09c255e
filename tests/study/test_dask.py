"""A real scheduler and two worker processes, on loopback."""

import json
import os
import subprocess
import sys
from contextlib import suppress

import pytest

from fedserve_lab.result import SimulationResult
from fedserve_lab.simulation import simulate
from tests.server.harness import wait_for
from tests.study.helpers import ROOT, start_study, write_study

pytestmark = pytest.mark.heavy
pytest.importorskip("distributed")


@pytest.fixture
def cluster(tmp_path):
    """The scheduler's address and process, and the workers by process id."""
    processes = []

    def start(name, *arguments):
        (home := tmp_path / f"node-{len(processes)}").mkdir()
        command = [sys.executable, "-m", f"distributed.cli.dask_{name}", *arguments]
        command += ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        environment = os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(home)}
        processes.append(subprocess.Popen(command, cwd=home, env=environment))
        return processes[-1]

    def address():
        with suppress(OSError, ValueError):
            return json.loads((tmp_path / "scheduler.json").read_text())["address"]

    try:
        scheduler = start("scheduler", "--port=0", f"--scheduler-file={tmp_path}/scheduler.json")
        workers = [start("worker", wait_for(address), "--nthreads=1", "--no-nanny") for _ in "ab"]
        yield address(), scheduler, {worker.pid: worker for worker in workers}
    finally:
        for process in processes:
            process.kill()
            process.wait()


def start_held_study(folder, address):
    """Returns once a run is under way on a worker, and that worker's process id."""
    (folder / "gate").write_text("hold")
    text = f"""
        task = "tests.study.plugins:make_task"
        task_params.gate = "{folder / "gate"}"
        rule = "fedavg"
        seed = [0, 1, 2]
    """
    study = start_study(write_study(folder, text), "--out", folder / "out", "--scheduler", address)
    busy = wait_for(lambda: list(folder.glob("started-*")))
    return study, int(busy[0].name.removeprefix("started-"))


def test_a_study_outlives_a_worker_killed_in_mid_run(cluster, tmp_path):
    address, _, workers = cluster
    study, busy = start_held_study(tmp_path, address)
    workers[busy].kill()
    (tmp_path / "gate").write_text("open")
    output = study.communicate(timeout=250)[0]
    assert study.returncode == 0, output
    results = [SimulationResult.load(folder) for folder in (tmp_path / "out/runs").iterdir()]
    assert sorted(result.settings.seed for result in results) == [0, 1, 2]
    assert not list(tmp_path.glob("node-*/**/result.json"))
    here = simulate(results[0].settings, workers=1)
    assert here.rounds[-1].record.model_hash == results[0].rounds[-1].record.model_hash


def test_a_lost_scheduler_ends_the_study_and_fails_no_run(cluster, tmp_path):
    address, scheduler, _ = cluster
    study, _ = start_held_study(tmp_path, address)
    scheduler.kill()
    output = study.communicate(timeout=200)[0]
    assert study.returncode == 1
    assert "lost the Dask scheduler" in output
    assert "Traceback" not in output
    assert not list((tmp_path / "out/runs").iterdir())
