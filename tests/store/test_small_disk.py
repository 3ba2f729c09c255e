import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.heavy

OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]


def run_scenario(name, folder):
    if subprocess.run([*OWN_MOUNTS, "true"], capture_output=True).returncode:
        pytest.skip("this system allows no mount namespace")
    command = [*OWN_MOUNTS, sys.executable, "-m", "tests.store.small_disk", name, folder]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def test_a_full_disk_delays_the_run_and_changes_nothing(tmp_path):
    result = run_scenario("full", tmp_path)
    assert result.returncode == 0, result.stderr


def test_a_backup_on_a_read_only_disk_can_be_exported(tmp_path):
    result = run_scenario("read_only", tmp_path)
    assert result.returncode == 0, result.stderr


def test_a_server_starts_and_can_be_paused_and_read_on_a_full_disk(tmp_path):
    result = run_scenario("operated", tmp_path)
    assert result.returncode == 0, result.stderr
