"""What gets imported decides how quickly fedserve starts, and what a site must install."""

import subprocess
import sys

import pytest

from tests.server.harness import fedserve_command

HEAVY = {"numpy", "torch", "grpc", "pydantic", "matplotlib", "scipy", "cryptography", "cupy"}


@pytest.mark.parametrize(
    ("arguments", "allowed"),
    [
        (["-c", "import fedserve"], set()),
        (["-m", "fedserve", "--help"], set()),
        (["-c", "import fedserve; fedserve.aggregate([[1.0]])"], {"numpy"}),
        (["-c", "import fedserve; fedserve.Client"], {"numpy", "grpc"}),
    ],
)
def test_heavy_libraries_load_only_when_used(arguments, allowed):
    command = [sys.executable, "-X", "importtime", *arguments]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert {line.split("|")[-1].strip() for line in report.splitlines()} & HEAVY == allowed


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "client.py").write_text("mine")
    result = fedserve_command("init", tmp_path)
    assert result.returncode == 1 and "exists already" in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
