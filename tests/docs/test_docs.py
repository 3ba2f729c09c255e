"""The manual's commands and snippets, run as a reader would run them."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import fedserve
from tests.server.harness import free_port

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "clients/examples/README.md"]
SET_UP = ("make ", "pip ", "python3 -m venv", ". .venv")  # CI itself and tests/install run these


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("page", "products"),
    [
        ("README.md", ["my-federation/model.safetensors"]),
        pytest.param(
            "docs/getting-started.md",
            ["my-federation/model.safetensors", "**/first/result.json"],
            marks=pytest.mark.heavy,
        ),
    ],
)
def test_the_commands_run(page, products, tmp_path):
    lines = [
        line for line in "".join(blocks(page, "sh")).splitlines() if not line.startswith(SET_UP)
    ]
    script = re.sub(r"fedserve init [\w-]+", rf"\g<0> --port {free_port()}", "\n".join(lines))
    script = script.replace(" --port 7040", "")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    shell = subprocess.Popen(
        ["bash", "-ec", f"{script}\nwait"],
        cwd=tmp_path,
        env=os.environ | {"PATH": path, "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        output, _ = shell.communicate(timeout=360)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    assert shell.returncode == 0
    accuracies = re.findall(r"the final model gets (\d+)%", output)
    assert len(accuracies) == 3 and min(map(int, accuracies)) >= 85
    assert all(list(tmp_path.glob(product)) for product in products)


@pytest.mark.parametrize("page", ["README.md", "docs/getting-started.md", "docs/own-model.md"])
def test_the_snippets_run(page):
    for snippet in blocks(page, "python"):
        model = {"w": np.zeros(2, np.float32)}
        run = {"rounds": 1, "clients_per_round": 1}
        with fedserve.Server(run, task=fedserve.Task(model)) as server:
            given = {"model": model, "data": [0], "train": lambda m: m["w"].fill(3)}
            exec(snippet.replace("127.0.0.1:7040", server.address), given)
            assert (server.weights()["w"] == (3 if "train(model)" in snippet else 0)).all()


def test_the_readmes_make_targets_exist():
    targets = re.findall(r"^make ([\w-]+)", "".join(blocks("README.md", "sh")), re.M)
    assert {"demo", "test"} <= set(targets)
    subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
