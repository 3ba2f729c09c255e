"""What the first release wrote, and programs written for it, under today's code."""

import csv
import json
import os
import re
import subprocess
import sys
import sysconfig
from contextlib import ExitStack
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from tests.install.test_installs import ROOT, run
from tests.server.harness import free_port

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900), pytest.mark.xdist_group("upgrade")]

FIRST_RELEASE = "18b3411"
NEW = sys.executable
SITES = ["site-a", "site-b", "site-c"]


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """A Python that has the first release, and today's versions of its dependencies."""
    folder = tmp_path_factory.mktemp("first-release")
    run("git", "clone", ROOT, folder / "source")
    run("git", "checkout", FIRST_RELEASE, cwd=folder / "source")
    run(NEW, "-m", "venv", "--without-pip", folder / "venv")
    (packages,) = (folder / "venv").glob("lib/*/site-packages")
    run(NEW, "-m", "pip", "install", "--no-deps", "--target", packages, folder / "source")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = folder / "venv/bin/python"
    assert "0.1.0" in fedserve(python, folder, "--version")
    return python


def fedserve(python, folder, *arguments):
    return run(python, "-m", "fedserve", *arguments, cwd=folder)


def federate(server, sites, project):
    """Returns what each site says of the final model."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    commands = [[server, "-m", "fedserve", "serve", "--exit-when-done"]]
    commands += [[sites, "client.py", name] for name in SITES]
    with ExitStack() as stack:
        processes = []
        for command in commands:
            options = {"cwd": project, "env": environment, "stdout": subprocess.PIPE, "text": True}
            processes.append(stack.enter_context(subprocess.Popen(command, **options)))
            stack.callback(processes[-1].kill)
        said = "".join(process.communicate(timeout=180)[0] for process in processes)
        assert [process.returncode for process in processes] == [0] * 4
    return [int(share) for share in re.findall(r"gets (\d+)%", said)]


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def starter(python, folder):
    fedserve(python, folder, "init", "project", "--port", free_port())
    return folder / "project"


def is_part_of(old, new):
    """Whether `new` says all that `old` says."""
    if isinstance(old, dict):
        return all(key in new and is_part_of(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_part_of, old, new))
    return old == new


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_its_starter_project_runs_unchanged(old, tmp_path):
    accuracies = federate(NEW, NEW, starter(old, tmp_path))
    assert len(accuracies) == 3 and min(accuracies) >= 85


@pytest.mark.parametrize("sites", ["old", "new"])
def test_its_guard_run_opens_whole_and_resumes_with_its_credentials(old, sites, tmp_path):
    project = starter(old, tmp_path)
    fedserve(old, project, "certify", "127.0.0.1")
    fedserve(old, project, "enrol", *SITES, "--examples", 400)
    client = project / "client.py"
    joining = re.search(r"with (fedserve.Client\(.*\)) as", client.read_text())[1]
    replace_in(client, joining, 'fedserve.Client(credentials=f"{name}.json")')
    replace_in(project / "fedserve.toml", "rounds = 10", "rounds = 4")
    federate(old, old, project)

    for name, python in (("old", old), ("new", NEW)):
        for form in ("json", "csv"):
            fedserve(python, project, "audit", "--out", f"{name}.{form}")
        fedserve(python, project, "export", "state", f"{name}.safetensors", "--round", 2)
    audit = json.loads((project / "old.json").read_text())
    assert is_part_of(audit, json.loads((project / "new.json").read_text()))
    assert is_part_of(table(project / "old.csv"), table(project / "new.csv"))
    models = (load_file(project / f"{name}.safetensors") for name in ("old", "new"))
    assert is_part_of(*({name: v.tolist() for name, v in model.items()} for model in models))

    replace_in(project / "fedserve.toml", "rounds = 4", "rounds = 10")
    assert min(federate(NEW, old if sites == "old" else NEW, project)) >= 85
    rounds = json.loads(fedserve(NEW, project, "audit"))["rounds"]
    assert is_part_of(audit["rounds"], rounds[: len(audit["rounds"])])
    assert [record["rule"] for record in rounds if record["status"] == "committed"] == 10 * [
        "guard"
    ]


def test_its_study_opens_whole_and_today_gives_the_same_figures(old, tmp_path):
    (tmp_path / "study.toml").write_text(
        'task = "fashion-mnist-mini"\nrule = ["median", "ensemble"]\nfailure = "sign-flip"\n'
        "rounds = 2\nlocal_epochs = 1\nbaselines = false\n"
    )

    def study(python, folder):
        said = fedserve(python, tmp_path, "study", "study.toml", "--out", folder, "--workers", 1)
        return said, {path.name: table(path) for path in Path(tmp_path, folder).glob("*.csv")}

    figures = study(old, "kept")[1]
    said, reread = study(NEW, "kept")
    assert "2 runs finished, 0 to go" in said and is_part_of(figures, reread)
    assert len(figures["rounds.csv"]) == 4
    assert study(NEW, "fresh")[1]["rounds.csv"] == figures["rounds.csv"]
