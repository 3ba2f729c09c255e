"""Installs into fresh environments outside the checkout, from the last commit."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import fedserve

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900), pytest.mark.xdist_group("installs")]

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TORCH = next(
    line
    for line in (ROOT / "requirements/constraints.txt").read_text().splitlines()
    if line.startswith("torch")
)


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def environment(folder):
    run(sys.executable, "-m", "venv", folder / "venv")
    return folder / "venv/bin"


def install(bin_, *arguments, **options):
    run(bin_ / "pip", "install", "--no-compile", *arguments, **options)


def assert_simulates(bin_, folder):
    options = "--task fashion-mnist-mini --rounds 2 --local-epochs 2 --workers 1 --out out"
    run(bin_ / "fedserve", "simulate", *options.split(), cwd=folder)
    assert json.loads((folder / "out/result.json").read_text())["final_accuracy"] > 0.25


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", ROOT, folder)
    return folder


@pytest.fixture(scope="module")
def dist(clone):
    run(sys.executable, "-m", "build", "--sdist", "--wheel", clone)
    return clone / "dist"


@pytest.mark.parametrize("source", ["*.whl", "*.tar.gz", "git"])
def test_an_install_can_simulate(source, clone, dist, tmp_path):
    bin_ = environment(tmp_path)
    install(bin_, TORCH, f"git+{clone.as_uri()}" if source == "git" else next(dist.glob(source)))
    assert_simulates(bin_, tmp_path)


def test_the_lower_bounds_of_the_dependencies_work(clone, dist, tmp_path):
    oldest = [need.split(",")[0].replace(">=", "==") for need in PROJECT["dependencies"]]
    bin_ = environment(tmp_path)
    install(
        bin_,
        *oldest,
        next(dist.glob("*.whl")),
        "pytest",
        "pytest-timeout",
        "hypothesis",
        "jsonschema",
    )
    assert_simulates(bin_, tmp_path)
    for name in ("tests", "bench", "pyproject.toml"):  # no source, so that the wheel is tested
        run("cp", "-r", clone / name, tmp_path)
    suites = ["server/test_updates.py", "server/test_transfers.py", "config", "rules", "engine"]
    suites += ["ops/test_tls.py", "ops/test_monitoring.py", "seeding"]
    suites += [f"models/test_{name}.py" for name in ("zoo", "data", "files")]
    run(bin_ / "pytest", "-m", "not heavy", *(f"tests/{suite}" for suite in suites), cwd=tmp_path)


SITE = """
import sys, numpy, fedserve
model = {"w": numpy.zeros(2, "float32")}
with fedserve.Client(sys.argv[1], client_id="site") as client:
    for round_ in client.rounds(model):
        model["w"] += 1
        round_.submit(1)
"""


def test_a_site_needs_no_compiler_and_its_serve_says_what_is_missing(clone, tmp_path):
    bin_ = environment(tmp_path)
    options = {"cwd": clone, "env": os.environ | {"PATH": str(bin_), "CXX": "false"}}
    install(bin_, "-r", "requirements/client.txt", **options)
    install(bin_, "--no-deps", "--config-settings", "wheel.cmake=false", ".", **options)
    task = fedserve.Task({"w": np.zeros(2, np.float32)})
    with fedserve.Server({"rounds": 2, "clients_per_round": 1}, task=task) as server:
        run(bin_ / "python", "-c", SITE, server.address, cwd=tmp_path)
        assert (server.weights()["w"] == 2).all()

    def serve():
        (tmp_path / "f.toml").write_text('server.listen = "127.0.0.1:0"\nrun.weights = "w"')
        command = [bin_ / "fedserve", "serve", "f.toml"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
        assert result.returncode == 1 and "Traceback" not in result.stderr
        return result.stderr

    assert "client-only install" in serve()
    light = ("torch", "scipy", "matplotlib")
    install(bin_, *(need for need in PROJECT["dependencies"] if not need.startswith(light)))
    assert "C++ compiler" in serve()
