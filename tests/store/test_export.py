import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedserve.errors import ConfigError
from fedserve.store import reader
from fedserve.store.export import export_model
from tests.server.harness import fedserve_command
from tests.store.runs import play, stateful, stored


def test_the_command_exports_beside_a_running_server(state, tmp_path):
    target = tmp_path / "model.safetensors"
    with stateful(state, keep_checkpoints=2) as sites, ThreadPoolExecutor(1) as pool:
        models = {4: sites.server.weights()}
        exporting = pool.submit(fedserve_command, "export", state, target)
        while not exporting.done():
            number = play(sites, len(models)).number
            models[number] = sites.server.weights()
    assert exporting.result().returncode == 0, exporting.result().stderr
    number = int(exporting.result().stdout.split()[5])
    np.testing.assert_equal(load_file(target), models[number])


def test_an_export_whose_round_is_pruned_under_it_takes_the_newest(state, tmp_path, monkeypatch):
    read = reader.read_checked
    with stateful(state, keep_checkpoints=2) as sites:

        def overtaken(*arguments):
            monkeypatch.undo()
            play(sites, 5, 6)
            return read(*arguments)

        monkeypatch.setattr(reader, "read_checked", overtaken)
        assert export_model(state / "runs/default", tmp_path / "model", None) == {"round": 6}
        np.testing.assert_equal(load_file(tmp_path / "model"), sites.server.weights())


def test_an_older_round_is_exported_as_an_ordinary_file(state, tmp_path):
    target = tmp_path / "model"
    export_model(state / "runs/default", target, 2)
    with stored(state) as run:
        np.testing.assert_equal(load_file(target), run.kept_model(2)[1].tensors())
    (tmp_path / "ordinary").touch()
    assert target.stat().st_mode == (tmp_path / "ordinary").stat().st_mode
    assert sorted(os.listdir(tmp_path)) == ["model", "ordinary", "state"]  # noqa: PTH208


@pytest.mark.parametrize("target", ["runs/default/run.sqlite", "runs", "absent/model", "pipe"])
def test_an_export_replaces_nothing_that_it_should_not(state, target):
    os.mkfifo(state / "pipe")
    with pytest.raises(ConfigError, match="cannot write"):
        export_model(state / "runs/default", state / target, None)
