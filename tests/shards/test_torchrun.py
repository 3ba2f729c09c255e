"""The server as torchrun starts it."""

import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from bench.rounds.processes import CHECKOUT, family, python_for
from fedserve.store.reader import RunReader
from tests.resilience.findings import Findings
from tests.resilience.rig import (
    STATEFUL_RUN,
    Deployment,
    HonestSite,
    check_sites,
    outcome,
    wait_for,
)
from tests.shards.conftest import variables_of

SITES, VALUES = 3, 300_001
EVERY_SITE = {"clients_per_round": SITES, "min_clients": SITES}


def sites_of(deployment):
    return [HonestSite(deployment.address, index, VALUES) for index in range(SITES)]


def finish(deployment, sites, rounds, ranks, run):
    """Returns what the run has stored, once it has ended and torchrun has."""
    findings = Findings()
    deployment.configure(**run, rounds=rounds)
    with deployment.serving(*python_for(ranks)) as launcher:
        check_sites(sites, rounds, findings)
        stop(launcher)
    assert findings.broken == []
    return outcome(deployment.run_folder)


def stop(launcher):
    processes = family(launcher.pid)
    launcher.terminate()
    launcher.wait(25)  # torchrun would kill a rank after 30
    assert not any(Path(f"/proc/{pid}").exists() for pid in processes)


def undisturbed(folder, rounds, ranks, run):
    calm = Deployment(folder, VALUES)
    return finish(calm, sites_of(calm), rounds, ranks, run)


def committed(deployment):
    with RunReader(deployment.run_folder) as stored:
        return stored.checkpoint().version


def await_rounds(deployment, starts):
    """Until the server has started so often, and has then committed a round."""
    wait_for(lambda: deployment.log.read_text().count("listening on") >= starts, "a restart")
    before = committed(deployment)
    wait_for(lambda: committed(deployment) > before, "a round")


def rank_process(launcher, rank):
    children = family(launcher.pid)[1:]
    (pid,) = (p for p in children if f"\0RANK={rank}\0" in Path(f"/proc/{p}/environ").read_text())
    return pid


def listening_hosts(pids):
    links = {
        str(fd.readlink())
        for pid in pids
        for fd in Path(f"/proc/{pid}/fd").iterdir()
        if fd.exists()
    }
    tables = (Path(f"/proc/net/{name}").read_text() for name in ("tcp", "tcp6"))
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return {r[1].split(":")[0] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in links}


def test_a_run_resumes_with_other_ranks_and_all_stay_on_loopback(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "set-by-a-cluster")
    run, spread = {"rule": "median", **EVERY_SITE}, Deployment(tmp_path / "spread", VALUES)
    spread.configure(**run)
    sites = sites_of(spread)
    with spread.serving(*python_for(3)) as launcher:
        await_rounds(spread, 1)
        hosts = listening_hosts(family(launcher.pid))
        assert hosts and all(host.endswith("0100007F") for host in hosts)
        stop(launcher)
    assert not re.search("CRITICAL| ERROR |every interface", spread.log.read_text())
    rounds = committed(spread) + 3
    assert finish(spread, sites, rounds, 2, run) == undisturbed(tmp_path / "one", rounds, 1, run)


@pytest.mark.parametrize(
    ("kills", "ranks"),
    [(1, 2), pytest.param(20, 3, marks=[pytest.mark.heavy, pytest.mark.timeout(900)])],
)
def test_killed_ranks_change_nothing(tmp_path, kills, ranks):
    run, battered = STATEFUL_RUN | EVERY_SITE, Deployment(tmp_path / "killed", VALUES)
    battered.configure(**run)
    sites, chance = sites_of(battered), random.Random(0)
    with battered.serving(*python_for(ranks, f"--max-restarts={kills}")) as launcher:
        for kill in range(1, kills + 1):
            await_rounds(battered, kill)
            victim = rank_process(launcher, kill % ranks)
            time.sleep(0.1 * chance.random())  # rounds follow each other without a pause
            os.kill(victim, signal.SIGKILL)
        await_rounds(battered, kills + 1)
        stop(launcher)
    rounds = committed(battered) + 2
    survived = finish(battered, sites, rounds, ranks, run)
    assert survived == undisturbed(tmp_path / "calm", rounds, ranks, run)


@pytest.mark.heavy
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_hangs_is_noticed_and_replaced(tmp_path, rank):
    run = {"rule": "median", **EVERY_SITE}
    hung = Deployment(tmp_path / "hung", VALUES, stall_seconds=8)
    hung.configure(**run)
    sites = sites_of(hung)
    with hung.serving(*python_for(2, "--max-restarts=1")) as launcher:
        await_rounds(hung, 1)
        os.kill(rank_process(launcher, rank), signal.SIGSTOP)
        await_rounds(hung, 2)
        stop(launcher)
    assert f"rank {rank} has died or hangs" in hung.log.read_text()
    rounds = committed(hung) + 2
    assert finish(hung, sites, rounds, 1, run) == undisturbed(tmp_path / "calm", rounds, 1, run)


@pytest.mark.parametrize(
    ("setting", "local_size", "message"),
    [
        ("", 1, "several machines.*shard_interface"),
        ('shard_interface = "ethh9"', 2, "unknown shard_interface 'ethh9'"),
    ],
)
def test_ranks_leave_loopback_only_for_a_named_interface(tmp_path, setting, local_size, message):
    (config := tmp_path / "fedserve.toml").write_text(f"[server]\n{setting}\n")
    done = subprocess.run(
        [sys.executable, "-m", "fedserve", "serve", config],
        env=os.environ | variables_of(0, 2, 1, local_size),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and re.search(f"error: .*{message}", done.stderr)


@pytest.mark.heavy
@pytest.mark.timeout(400)
@pytest.mark.parametrize("scene", ["two_machines", "plain_torchrun", "public_interface"])
def test_in_network_namespaces(tmp_path, scene):
    command = ["unshare", "-rn", sys.executable, "-m", "tests.shards.namespaces", scene, tmp_path]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
