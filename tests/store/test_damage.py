import os
import random
import shutil
import sqlite3
from contextlib import closing

import pytest

from fedserve.errors import StateError
from fedserve.store.export import export_model
from fedserve.store.writer import RunWriter
from tests.resilience.disks import ForgetfulDisk
from tests.server.harness import fedserve_command
from tests.store.runs import file_of, flip_bit, play, state_of, stateful, statuses, stored

DATABASE = "runs/default/run.sqlite"
FACTS = ["config", "meaning", "layout", "origin", "state", "progress", "notes"]
HARM = {
    "flipped bit": flip_bit,
    "flipped header": lambda path: flip_bit(path, 20),
    "cut short": lambda path: os.truncate(path, path.stat().st_size - 4),
    "emptied": lambda path: os.truncate(path, 0),
    "missing": lambda path: path.unlink(),
}


def start(state_dir):
    with stateful(state_dir):
        pass


def files_in(state_dir):
    return {path: path.read_bytes() for path in state_dir.rglob("*.safetensors")}


@pytest.mark.parametrize("key", ["model", "optimizer", "rule/foolsgold/site-1"])
@pytest.mark.parametrize("harm", [name for name in HARM if name != "flipped header"])
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(state, caplog, key, harm):
    third, fourth, victim = state_of(state, 3), state_of(state, 4), file_of(state, key)
    HARM[harm](victim)
    with stateful(state) as sites:
        assert state_of(state) == third
        assert statuses(state) == ["committed"] * 3 + ["rolled-back"]
        assert victim.name in sites.server.history()[3].reason
        assert victim.name in caplog.text and "went back to round 3" in caplog.text
        assert play(sites, 4).number == 5
    assert state_of(state) == fourth


def test_another_rounds_file_in_its_place_is_damage(state):
    shutil.copy(file_of(state, "model", 3), file_of(state, "model", 4))
    start(state)
    assert statuses(state)[-1] == "rolled-back"


def test_any_flipped_bit_in_a_file_is_noticed_or_harmless(state):
    path = file_of(state, "model")
    with stored(state) as run:
        whole, original = run.kept_model()[1].floats.tobytes(), path.read_bytes()
        noticed = 0
        for position in range(len(original)):
            flip_bit(path, position)
            try:
                assert run.kept_model()[1].floats.tobytes() == whole
            except StateError:
                noticed += 1
            path.write_bytes(original)
    assert noticed > 0.9 * len(original)


def test_with_no_whole_checkpoint_the_server_refuses_and_removes_nothing(state):
    for number in (2, 3, 4):
        flip_bit(file_of(state, "optimizer", number))
    before = files_in(state)
    with pytest.raises(StateError, match=r"00000004-optimizer.*no kept round is whole"):
        start(state)
    assert files_in(state) == before
    assert export_model(state / "runs/default", state.parent / "saved.safetensors", None) == {
        "round": 4
    }


def test_damage_under_a_running_server_never_reaches_the_model(state):
    with stateful(state) as sites:
        flip_bit(file_of(state, "rule/foolsgold/site-0"))
        with pytest.raises(StateError, match="checksum does not match"):
            play(sites, 5)
    assert len(statuses(state)) == 4


def test_a_damaged_model_is_not_exported(state):
    flip_bit(file_of(state, "model"))
    target = state.parent / "model.safetensors"
    with pytest.raises(StateError, match="checksum does not match"):
        export_model(state / "runs/default", target, None)
    assert not target.exists()


@pytest.mark.parametrize("harm", ["flipped header", "cut short", "emptied", "missing"])
def test_a_damaged_database_is_refused_and_no_file_is_lost(state, harm):
    before = files_in(state)
    if harm == "cut short":
        os.truncate(state / DATABASE, 8192)
    elif harm == "flipped header":
        flip_bit(state / DATABASE, 0)
    else:
        HARM[harm](state / DATABASE)
    with pytest.raises(StateError, match=r"run\.sqlite.*restore"):
        start(state)
    assert files_in(state) == before


def test_the_command_reports_damage_in_one_line(state):
    (state / DATABASE).write_bytes(b"no database" * 1000)
    result = fedserve_command("rollback", state, "--round", 3)
    assert result.returncode == 1
    assert "run.sqlite is damaged" in result.stderr and result.stderr.count("\n") == 1


def test_any_flipped_bit_in_the_database_is_noticed_or_harmless(state):
    def everything():
        with RunWriter(state / "runs/default", ForgetfulDisk(state)) as run:
            if damage := run.recover():
                assert "went back" not in damage
                raise StateError(damage)
            kept = [(run.checkpoint(n), run.contents(n)) for n in run.kept_rounds()]
            return kept, list(run.history()), [run.fact(key) for key in FACTS]

    whole, files, original = everything(), files_in(state), (state / DATABASE).read_bytes()
    chance, noticed = random.Random(0), 0
    for position in chance.sample([at for at, byte in enumerate(original) if byte], 400):
        damaged = bytearray(original)
        damaged[position] ^= 1 << chance.randrange(8)
        (state / DATABASE).write_bytes(damaged)
        try:
            assert everything() == whole, position
        except StateError:
            noticed += 1
    assert noticed > 200
    assert files_in(state) == files


def test_a_damaged_old_record_is_reported_and_the_run_goes_on(state, caplog):
    with closing(sqlite3.connect(state / DATABASE)) as database, database:
        database.execute(
            "UPDATE rounds SET value = replace(value, 'site-1', 'site-9') WHERE key = 1"
        )
    with stateful(state) as sites:
        assert "the record of round 1" in caplog.text
        assert play(sites, 5).number == 5
        with pytest.raises(StateError, match="row 1 of rounds does not match its checksum"):
            sites.server.history()


def test_a_copy_without_the_databases_log_is_refused(state, tmp_path):
    with stateful(state) as sites:
        play(sites, 5, 6)
        copy = shutil.copytree(state, tmp_path / "copy", ignore=shutil.ignore_patterns("*-wal"))
    before = files_in(copy)
    with pytest.raises(StateError, match=r"ends at round 4.*files of round 6.*run\.sqlite-wal"):
        start(copy)
    assert files_in(copy) == before


def test_a_newer_format_is_refused(state):
    with closing(sqlite3.connect(state / DATABASE)) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(StateError, match=r"has format 99.*upgrade fedserve"):
        start(state)


@pytest.fixture
def crashed(state, tmp_path):
    """Rounds 5 to 10 are only in the database's log."""
    with stateful(state) as sites:
        play(sites, *range(5, 11))
        return shutil.copytree(state, tmp_path / "crashed")


def every_file(state_dir):
    files = (state_dir / "runs").rglob("*")
    return {path: path.read_bytes() for path in files if path.is_file()}


@pytest.mark.parametrize("has_index", [True, False])
def test_refusing_and_reading_a_damaged_log_change_no_file(crashed, has_index):
    log = crashed / f"{DATABASE}-wal"
    flip_bit(log, log.stat().st_size // 4)
    if not has_index:
        (crashed / f"{DATABASE}-shm").unlink()
    before = every_file(crashed)
    with pytest.raises(StateError, match="missing or damaged"):
        start(crashed)
    assert fedserve_command("rollback", crashed, "--round", 4).returncode == 1
    fedserve_command("audit", crashed)
    fedserve_command("export", crashed, crashed.parent / "model.safetensors")
    assert every_file(crashed) == before
    flip_bit(log, log.stat().st_size // 4)
    assert statuses(crashed) == ["committed"] * 10


def test_a_start_that_is_refused_for_its_settings_changes_no_file(crashed):
    before = every_file(crashed)
    with pytest.raises(StateError, match="seed was"), stateful(crashed, seed=1):
        pass
    assert every_file(crashed) == before
