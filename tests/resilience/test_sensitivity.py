"""The proofs must notice a server that breaks its promises."""

import pytest
from typer.testing import CliRunner

from bench import resilience as command
from fedserve.store.writer import RunWriter
from tests.resilience import fuzz
from tests.resilience.disks import ForgetfulDisk
from tests.resilience.faults import Trial, cut_power_throughout
from tests.resilience.findings import Findings


def broken_promises(folder, make_disk=ForgetfulDisk):
    findings = Findings()
    trial = Trial(folder / "run", rounds=2, clients=2, findings=findings)
    cut_power_throughout(trial, make_disk(trial.root), seed=0)
    return findings.broken


@pytest.mark.parametrize(
    "skipped", ["*-model-*", "*-rule-*", "*-optimizer-*", "checkpoints", "draft", "runs", "state"]
)
def test_a_missing_sync_is_noticed(tmp_path, skipped):
    class Careless(ForgetfulDisk):
        def sync(self, path):
            if not path.match(skipped):
                super().sync(path)

    assert broken_promises(tmp_path, Careless)


def test_an_unsynced_commit_is_noticed(tmp_path, monkeypatch):
    transaction = RunWriter._transaction

    def careless(self, durable=True):
        return transaction(self, durable=self.folder.name == "draft")

    monkeypatch.setattr(RunWriter, "_transaction", careless)
    assert any("round 1 is lost" in promise for promise in broken_promises(tmp_path))


def test_a_broken_promise_fails_the_command(tmp_path, monkeypatch):
    monkeypatch.setattr(fuzz, "prove", lambda *_: Findings(broken=["the model changed"]))
    monkeypatch.setattr(command.tempfile, "tempdir", str(tmp_path))
    result = CliRunner().invoke(command.app, ["fuzz"])
    assert result.exit_code == 1
    assert "BROKEN: the model changed" in result.output
