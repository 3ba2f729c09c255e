"""Scenarios on a file system of their own. test_small_disk.py runs them in a mount namespace."""

import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path

from fedserve.store.export import export_model
from tests.resilience.findings import Findings
from tests.resilience.rig import (
    STATEFUL_RUN,
    Deployment,
    HonestSite,
    check_sites,
    outcome,
    wait_for,
)
from tests.server.harness import fedserve_command
from tests.store.runs import play, stateful

VALUES, ROUNDS = 20_000, 4


def mount(folder, options):
    folder.mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], check=True)


def fill(path, spare):
    try:
        with path.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(4096))
    except OSError as error:
        assert error.errno == errno.ENOSPC
    with path.open("ab") as file:
        file.truncate(path.stat().st_size - spare)


def run(folder, spare=None):
    """With `spare`, only that many bytes are free until the server has failed twice."""
    deployment, findings = Deployment(folder, VALUES), Findings()
    deployment.configure(**STATEFUL_RUN, clients_per_round=2, min_clients=2, rounds=ROUNDS)
    mount(deployment.state_dir, "size=8m")
    with deployment.serving():
        if spare is not None:
            fill(deployment.state_dir / "filler", spare)
        sites = [HonestSite(deployment.address, index, VALUES) for index in range(2)]
        if spare is not None:
            wait_for(lambda: deployment.log.read_text().count("failed: ") >= 2, "two failures")
            (deployment.state_dir / "filler").unlink()
        check_sites(sites, ROUNDS, findings)
    log = deployment.log.read_text()
    assert not findings.broken and "Traceback" not in log, (findings.broken, log)
    assert spare is None or "No space left" in log or "disk is full" in log, log
    return outcome(deployment.run_folder)


def full(folder):
    expected = run(folder / "roomy")
    # No room to open a round; none for its first file; none for a later round's.
    for spare in (0, 60_000, 700_000):
        assert run(folder / str(spare), spare) == expected


def read_only(folder):
    mount(folder / "backup", "size=8m")
    with stateful(folder / "backup/stopped") as sites:
        play(sites, 1, 2)
        shutil.copytree(folder / "backup/stopped", folder / "backup/live")
        without_index = shutil.ignore_patterns("*-shm")
        shutil.copytree(folder / "backup/stopped", folder / "backup/bare", ignore=without_index)
    subprocess.run(["mount", "-o", "remount,bind,ro", folder / "backup"], check=True)
    for copy in ("stopped", "live", "bare"):
        assert export_model(folder / "backup" / copy / "runs/default", folder / "model", None) == {
            "round": 2
        }


def operated(folder):
    """Started, read and paused with not a byte free, after a kill."""

    def command(*arguments):
        result = fedserve_command(*arguments, cwd=folder)
        assert result.returncode == 0, (arguments, result.stderr, deployment.log.read_text())
        return result.stdout

    deployment, findings = Deployment(folder, VALUES), Findings()
    run = {**STATEFUL_RUN, "clients_per_round": 2, "min_clients": 2}
    mount(deployment.state_dir, "size=8m")
    deployment.configure(**run, rounds=2)
    with deployment.serving():
        sites = [HonestSite(deployment.address, index, VALUES) for index in range(2)]
        check_sites(sites, 2, findings)
    fill(filler := deployment.state_dir / "filler", 0)
    assert len(json.loads(command("audit"))["rounds"]) == 2
    command("export", "state", "model.safetensors")

    deployment.configure(**run, rounds=3)
    with deployment.serving():
        wait_for(lambda: "failed: " in deployment.log.read_text(), "the disk's refusal")
        filler.unlink()
        wait_for(lambda: "2 rounds committed" in deployment.log.read_text(), "the run to load")
        wait_for(lambda: fedserve_command("status", cwd=folder).returncode == 0, "the operator")
        fill(filler, 0)
        command("run", "pause")
        assert "paused" in command("status")
        command("audit"), command("export", "state", "model.safetensors")
        filler.unlink()
        command("run", "resume")
        sites = [HonestSite(deployment.address, index, VALUES) for index in range(2)]
        wait_for(lambda: not any(site.is_alive() for site in sites), "the last round")
    assert len(json.loads(command("audit"))["rounds"]) == 3 and not findings.broken


if __name__ == "__main__":
    {"full": full, "read_only": read_only, "operated": operated}[sys.argv[1]](Path(sys.argv[2]))
