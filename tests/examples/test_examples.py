"""Each example, run as its README says."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fedserve.store.reader import RunReader
from tests.server.harness import free_port, serving

ROOT = Path(__file__).parents[2]


def federate(name, tmp_path, programs, prepare=None):
    """Returns each site's last line as words, and the run's history."""
    shutil.copytree(ROOT / "protos", tmp_path / "protos")
    folder = shutil.copytree(ROOT / "clients/examples" / name, tmp_path / "clients/examples" / name)
    if prepare:
        subprocess.run(prepare, cwd=folder, check=True)
    address, config = f"127.0.0.1:{free_port()}", folder / "fedserve.toml"
    config.write_text(config.read_text().replace('"127.0.0.1:7040"', f'"{address}"\nhttp = false'))
    options = {
        "cwd": folder,
        "stdout": subprocess.PIPE,
        "env": os.environ | {"OMP_NUM_THREADS": "1"},
    }
    with serving(config, "--exit-when-done") as server:
        sites = [
            subprocess.Popen([*program, str(site), address], text=True, **options)
            for site, program in enumerate(programs)
        ]
        try:
            assert server.wait(400) == 0, config.with_suffix(".log").read_text()
            outputs = [site.communicate(timeout=60)[0] for site in sites]
        finally:
            for site in sites:
                site.kill()
    assert [site.returncode for site in sites] == [0] * len(sites)
    with RunReader(folder / "state/runs/default") as stored:
        return [output.splitlines()[-1].split() for output in outputs], list(stored.history())


PYTHON = [sys.executable, "client.py"]


def heavy(*values):
    return pytest.param(*values, marks=pytest.mark.heavy)


@pytest.mark.timeout(500)
@pytest.mark.parametrize(
    ("name", "sites", "accuracy", "rule"),
    [
        heavy("pytorch", 3, 0.55, "ensemble"),
        ("sklearn", 3, 0.9, "ensemble"),
        heavy("lora", 2, 0.9, "guard"),
        heavy("keras", 3, 0.9, "ensemble"),
        heavy("jax", 3, 0.9, "ensemble"),
        heavy("lightning", 3, 0.9, "guard"),
        heavy("trainer", 3, 0.9, "guard"),
    ],
)
def test_the_example_learns(name, sites, accuracy, rule, tmp_path):
    lines, history = federate(name, tmp_path, [PYTHON] * sites)
    assert all(line == lines[0] for line in lines)
    assert float(lines[0][1]) > accuracy and history[-1].rule == rule
    models = tmp_path.glob("**/checkpoints/*-model-*")
    assert max(path.stat().st_size for path in models) < 200_000  # so no pretrained encoder


@pytest.mark.heavy
def test_opacus_sites_learn_under_the_default_rule_unaccused_and_report_their_epsilon(tmp_path):
    lines, history = federate("opacus", tmp_path, [PYTHON] * 3)
    assert float(lines[0][1]) > 0.9 and {record.rule for record in history} == {"guard"}
    rows = [row for record in history for row in record.clients]
    assert {row.standing for row in rows} == {"trusted"} and not any(x.backdoors for x in history)
    spent = [record.metric_details["epsilon"].worst for record in history]
    assert spent == sorted(set(spent)) and 2.5 < spent[-1] <= 3.01


@pytest.mark.heavy
def test_dittos_personal_models_beat_the_shared_one_and_the_server_hears_of_both(tmp_path):
    lines, history = federate("ditto", tmp_path, [PYTHON] * 3)
    personal, shared = (sorted(float(line[at]) for line in lines) for at in (1, 3))
    assert personal[0] > shared[0] + 0.05
    final = {"personal_accuracy": personal[1], "accuracy": shared[1]}
    assert history[-1].metrics == pytest.approx(final, abs=0.001)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "model", "unwanted"),
    [("keras", "make_model", {"torch", "flax"}), ("jax", "make_params", {"torch", "keras"})],
)
def test_a_site_imports_only_its_own_framework(name, model, unwanted, tmp_path):
    code = f"""
import sys, fedserve, rings
model = rings.{model}()
with fedserve.Client(sys.argv[1], "a") as client:
    client.receive(model).update()
print(*sys.modules)
"""
    folder = shutil.copytree(ROOT / "clients/examples" / name, tmp_path / name)
    address, config = f"127.0.0.1:{free_port()}", folder / "fedserve.toml"
    text = config.read_text().replace("127.0.0.1:7040", address)
    config.write_text(text.replace("clients_per_round = 3", "clients_per_round = 1"))
    with serving(config):
        imported = subprocess.check_output([sys.executable, "-c", code, address], cwd=folder)
    assert "grpc" in imported.decode().split() and unwanted.isdisjoint(imported.decode().split())


@pytest.mark.heavy
def test_a_node_site_trains_beside_python_sites(tmp_path):
    programs = [["node", "client.mjs"], PYTHON, PYTHON]
    lines, history = federate(
        "node", tmp_path, programs, ["npm", "install", "--no-audit", "--no-fund"]
    )
    for line in lines:
        assert list(map(float, line[1:])) == pytest.approx([3, -2, 1], abs=0.02)
    node = [(record.clients[0].client_id, record.clients[0].status) for record in history]
    assert node == [("node-0", "accepted")] * 20
