"""Short forms of `python -m bench.resilience`."""

import pytest

from tests.resilience import crash, faults, fuzz, soak


@pytest.mark.parametrize("transfer", ["float32", pytest.param("int4", marks=pytest.mark.heavy)])
def test_a_killed_run_ends_as_an_uninterrupted_one(tmp_path, transfer):
    findings = crash.prove(tmp_path, kills=8, clients=3, values=1000, seed=0, transfer=transfer)
    assert findings.broken == []


def test_disk_faults_and_power_cuts_lose_no_committed_round(tmp_path):
    findings = faults.prove(tmp_path, rounds=3, clients=2, stride=3, seed=0)
    assert findings.broken == []


@pytest.mark.heavy
def test_churn_and_cut_uploads_leave_nothing_behind(tmp_path):
    findings = soak.prove(tmp_path, rounds=200, values=20_000, seed=0)
    assert findings.broken == []


def test_bad_calls_change_nothing(tmp_path):
    findings = fuzz.prove(tmp_path, calls=2500, seed=0)
    assert findings.broken == []
