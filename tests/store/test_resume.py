import shutil
import threading

import numpy as np
import pytest
from safetensors.numpy import save_file

import fedserve
from fedserve.errors import StateError
from fedserve.store.writer import RunWriter
from tests.ops.harness import cli, write_weights
from tests.server.harness import small_model, take_part
from tests.store.make_fixture import FIXTURES, serving
from tests.store.runs import play, state_of, stateful, statuses, stored


def test_a_restart_changes_nothing(state, tmp_path):
    with stateful(state) as sites:
        play(sites, 5, 6)
    with stateful(tmp_path / "uninterrupted") as sites:
        play(sites, *range(1, 7))
    assert state_of(state) == state_of(tmp_path / "uninterrupted")


def test_a_restart_selects_the_same_clients(tmp_path):
    def selections(folder, *stretches):
        for seeds in stretches:
            with stateful(folder, count=8, clients_per_round=3) as sites:
                play(sites, *seeds)
                history = sites.server.history()
        return [tuple(client.client_id for client in record.clients) for record in history]

    restarted = selections(tmp_path / "a", [1, 2], [3], [4])
    assert restarted == selections(tmp_path / "b", [1, 2, 3, 4])
    assert len(set(restarted)) > 1


def test_a_second_server_is_locked_out(state):
    with stateful(state) as sites:
        with pytest.raises(StateError, match="in use by a running server"), stateful(state):
            pass
        assert play(sites, 5).number == 5


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 7}, "seed was 0 and is now 7"),
        ({"local": ["bias"]}, "tensor bias was parameter .* and is now absent"),
        ({"frozen": ["bias"]}, "tensor bias was parameter"),
        (
            {"task": fedserve.Task({**small_model(), "weight": np.zeros((8, 4), np.float32)})},
            r"tensor weight was .*\(4, 8\) and is now .*\(8, 4\)",
        ),
    ],
)
def test_a_changed_meaning_is_refused_by_name(state, change, named):
    before = state_of(state)
    with pytest.raises(StateError, match=named), stateful(state, **change):
        pass
    with stateful(state):
        assert state_of(state) == before


def test_settings_that_keep_the_meaning_may_change(state):
    changes = {"rounds": 9, "min_clients": 3, "deadline_seconds": 5, "keep_checkpoints": 2}
    with stateful(state, **changes) as sites:
        play(sites, 5)
    assert statuses(state) == ["committed"] * 5


def test_a_setting_that_a_later_release_adds_counts_as_its_default(state):
    with RunWriter(state / "runs/default") as run:
        meaning = run.fact("meaning")
        del meaning["transfer"], meaning["optimizer"]["epsilon"]
        run.set_facts(meaning=meaning)
    with stateful(state) as sites:
        assert [change.key for change in play(sites, 5).changes] == ["keep_checkpoints"]
    with pytest.raises(StateError, match="transfer was"), stateful(state, transfer="bfloat16"):
        pass


@pytest.mark.parametrize("fate", ["replaced by an export", "deleted"])
def test_a_run_needs_nothing_outside_its_state_directory(tmp_path, fate):
    weights = write_weights(tmp_path)
    run = {"weights": weights, "clients_per_round": 1, "rounds": 1}
    for rounds in (1, 2):
        with fedserve.Server({**run, "rounds": rounds}, state_dir=tmp_path / "state") as server:
            take_part(server, "a", lambda round_: round_.submit(1, np.ones(36)))
            assert (server.weights()["bias"] == rounds).all()
        if fate == "deleted":
            weights.unlink(missing_ok=True)
        else:
            cli("export", tmp_path / "state", weights)


def test_another_weights_file_is_another_run(tmp_path):
    with fedserve.Server({"weights": write_weights(tmp_path)}, state_dir=tmp_path / "state"):
        other = tmp_path / "other.safetensors"
    save_file({name: values + 1 for name, values in small_model().items()}, other)
    with (
        pytest.raises(StateError, match="weights was a file with checksum"),
        fedserve.Server({"weights": other}, state_dir=tmp_path / "state"),
    ):
        pass


def test_a_run_that_began_under_the_first_format_keeps_its_f(tmp_path):
    state = shutil.copytree(FIXTURES / "format-1", tmp_path / "state")
    for _ in range(2):  # before the migration, and after it
        with serving(state) as sites, stored(state) as run:
            assert run.fact("meaning")["rule_params"] == {"f": 0}
            sites.server.close_round()
            sites.server.open_round()


def test_a_reader_in_the_servers_process_only_delays_its_first_write(state, tmp_path):
    with stateful(state) as sites:
        play(sites, 5)
        crashed = shutil.copytree(state, tmp_path / "crashed")  # so that there is a log
    with stateful(crashed) as sites:
        reader = stored(crashed)
        assert reader.kept_rounds()
        threading.Timer(0.3, reader.close).start()
        assert play(sites, 6).number == 6
