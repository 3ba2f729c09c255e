import math
from itertools import pairwise

import pytest

from fedserve.config import RunConfig
from fedserve.errors import StateError
from fedserve.store import reader
from fedserve.store.disk import Disk
from fedserve.store.retention import Retention
from fedserve.store.writer import RunWriter
from tests.resilience.disks import FaultyDisk
from tests.server.harness import fedserve_command
from tests.store.runs import file_of, flip_bit, play, state_of, stateful, statuses, stored


def roll_back(state_dir, number):
    with RunWriter(state_dir / "runs/default") as run:
        run.rollback(number, "poisoned")


def test_only_the_kept_rounds_files_stay(tmp_path):
    with stateful(tmp_path, count=6, clients_per_round=2, keep_checkpoints=3) as sites:
        play(sites, *range(20))
    with stored(tmp_path) as run:
        assert run.kept_rounds() == [18, 19, 20]
        needed = {file.name for n in run.kept_rounds() for file in run.contents(n).values()}
        assert {path.name for path in run.files.iterdir()} == needed
    # Three models and optimiser states, a vector for each site, and four that two rounds replaced.
    assert len(needed) == 3 + 3 + 6 + 4
    assert len(statuses(tmp_path)) == 20


def test_a_rollback_restores_rule_and_optimiser_state(state, tmp_path):
    result = fedserve_command("rollback", state, "--round", 2)
    assert result.returncode == 0, result.stderr
    with stateful(state) as sites:
        assert play(sites, 8, 9).number == 6
    with stateful(tmp_path / "never-poisoned") as sites:
        play(sites, 1, 2, 8, 9)
    assert state_of(state) == state_of(tmp_path / "never-poisoned")
    assert statuses(state) == ["committed"] * 2 + ["rolled-back"] * 2 + ["committed"] * 2


def test_a_rollback_forgets_sites_that_came_later(tmp_path):
    with stateful(tmp_path, count=8, clients_per_round=2) as sites:
        play(sites, 1)
        first = state_of(tmp_path)
        play(sites, 2, 3, 4)
    assert state_of(tmp_path).keys() > first.keys()
    roll_back(tmp_path, 1)
    assert state_of(tmp_path) == first


def test_a_rollback_drops_the_open_round_and_does_not_reuse_its_number(state):
    with stateful(state) as sites:
        assert sites.server.open_round().number == 5
    roll_back(state, 3)
    with stateful(state) as sites:
        assert play(sites, 5).number == 6


def test_only_the_last_rollbacks_files_are_set_aside(state):
    roll_back(state, 3)
    roll_back(state, 2)
    assert {path.name[:8] for path in (state / "runs/default/rolled-back").iterdir()} == {
        "00000003"
    }


def test_a_rollback_that_cannot_work_changes_nothing(state):
    flip_bit(file_of(state, "optimizer", 2))
    with pytest.raises(StateError, match="round 1 is not kept; kept: 2, 3, 4"):
        roll_back(state, 1)
    with pytest.raises(StateError, match="checksum does not match"):
        roll_back(state, 2)
    with stateful(state):
        assert "in use" in fedserve_command("rollback", state, "--round", 3).stderr
    assert statuses(state) == ["committed"] * 4


def test_foolsgold_touches_only_the_participants_files(tmp_path, monkeypatch):
    def traffic(population):
        folder, disk, reads = tmp_path / str(population), FaultyDisk(Disk()), []
        with stateful(folder, population, disk, clients_per_round=4) as sites:
            while len(state_of(folder)) < population + 2:
                play(sites, len(disk.operations))
            with monkeypatch.context() as patch:
                read = reader.read_checked
                patch.setattr(reader, "read_checked", lambda *a: reads.append(a) or read(*a))
                disk.operations.clear()
                play(sites, 0)
        return len(reads), disk.operations.count("write"), disk.operations.count("sync")

    assert traffic(20) == traffic(4) == (4, 6, 7)


def test_by_default_a_poisoning_found_late_can_still_be_undone(tmp_path):
    with stateful(tmp_path / "poisoned", keep_milestones=True) as sites:
        play(sites, *range(30))
    with stored(tmp_path / "poisoned") as run:
        assert run.kept_rounds() == [0, 1, 2, 4, 8, 16, *range(21, 31)]
        needed = {file.name for n in run.kept_rounds() for file in run.contents(n).values()}
        assert {path.name for path in run.files.iterdir()} == needed
    roll_back(tmp_path / "poisoned", 4)
    with stateful(tmp_path / "clean") as sites:
        play(sites, *range(4))
    assert state_of(tmp_path / "poisoned") == state_of(tmp_path / "clean")
    assert RunConfig().keep_milestones


def test_old_models_grow_with_the_logarithm_and_leave_no_wide_gap():
    retention, kept = Retention(10, milestones=True), []
    for newest in range(5000):
        kept = [version for version in [*kept, newest] if retention.wants(version, newest)]
        assert kept[0] == 0 and len(kept) <= 12 + 2 * math.log2(newest + 1)
        # Undoing harm that began just after a kept model costs few more rounds than it has had.
        assert all(newest - old <= 4 * (newest - new + 1) for old, new in pairwise(kept))
