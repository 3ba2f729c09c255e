"""Scenes that run in a network namespace of their own: `unshare -rn python -m ... SCENE FOLDER`."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from bench.rounds.peers import is_isolated
from bench.rounds.processes import kill_family, python_for
from tests.resilience.findings import Findings
from tests.resilience.rig import Deployment, check_sites, outcome, wait_for
from tests.shards.test_torchrun import (
    EVERY_SITE,
    VALUES,
    await_rounds,
    committed,
    finish,
    rank_process,
    sites_of,
    stop,
    undisturbed,
)

RUN = {"rule": "median", **EVERY_SITE}
TORCHRUN = sys.executable, "-m", "torch.distributed.run"


def ip(*commands, inside=()):
    for command in commands:
        subprocess.run([*inside, "ip", *command.split()], check=True)


def two_machines(folder):
    """Each has its own namespace, config and torchrun, and a cable joins them."""
    first, second = (Deployment(folder / name, VALUES) for name in ("first", "second"))
    for machine in (first, second):
        machine.server["shard_interface"] = "cable"
        machine.configure(**RUN)
    keeper = subprocess.Popen(["unshare", "-n", "sleep", "400"])
    other = None
    try:
        own = Path("/proc/self/ns/net").readlink()
        wait_for(lambda: Path(f"/proc/{keeper.pid}/ns/net").readlink() != own, "a namespace")
        there = "nsenter", f"--net=/proc/{keeper.pid}/ns/net"
        ip(f"link add cable type veth peer name cable netns {keeper.pid}")
        ip("addr add 10.0.0.1/24 dev cable", "link set cable up")
        ip("addr add 10.0.0.2/24 dev cable", "link set cable up", "link set lo up", inside=there)
        torchrun = *TORCHRUN, "--nnodes=2", "--master-addr=10.0.0.1", "--max-restarts=1"
        command = *torchrun, "--node-rank=1", "--nproc-per-node=2", "-m", "fedserve", "serve"
        other = subprocess.Popen([*there, *command, second.config])
        sites = sites_of(first)
        with first.serving(*torchrun, "--node-rank=0") as launcher:
            await_rounds(first, 1)
            os.kill(rank_process(other, 2), signal.SIGKILL)
            await_rounds(first, 2)
            stop(launcher)
    finally:
        for process in filter(None, (other, keeper)):
            kill_family(process)
    assert "rank 0 of 3 serves" in first.log.read_text()
    rounds = committed(first) + 2
    assert finish(first, sites, rounds, 1, RUN) == undisturbed(folder / "calm", rounds, 1, RUN)


def plain_torchrun(folder):
    """With torchrun's own rendezvous, which listens on every interface of this namespace."""
    plain, findings = Deployment(folder / "plain", VALUES), Findings()
    plain.configure(**RUN, rounds=3)
    sites, scripts = sites_of(plain), Path(sys.executable).parent
    command = "--nproc-per-node", "3", "--no-python", scripts / "fedserve", "serve", plain.config
    done = subprocess.run(
        [*TORCHRUN, *command, "--exit-when-done"], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0 and "add `--rdzv-backend loopback`" in done.stderr, done.stderr
    check_sites(sites, 3, findings)
    assert findings.broken == []
    assert outcome(plain.run_folder) == undisturbed(folder / "calm", 3, 1, RUN)


def public_interface(folder):
    ip("link add open type veth peer name end", "addr add 11.0.0.1/24 dev open")
    exposed = Deployment(folder, VALUES)
    exposed.server["shard_interface"] = "open"
    exposed.configure(**RUN)
    command = [*python_for(2), "-m", "fedserve", "serve", exposed.config]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode and "has the public address 11.0.0.1" in done.stderr, done.stderr


if __name__ == "__main__":
    assert is_isolated(), "run this under unshare -rn"
    ip("link set lo up")
    globals()[sys.argv[1]](Path(sys.argv[2]))
