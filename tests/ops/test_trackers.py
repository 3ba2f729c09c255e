"""TensorBoard, MLflow and `on_round`, read back with the real packages."""

import logging
import threading
from dataclasses import replace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fedserve.config import load_config
from tests.ops.harness import scored_task, submit
from tests.server.harness import federation, small_model, wait_for


def tracked(folder, task=None, **run):
    return federation(
        3, task=task or scored_task(), settings={"state_dir": folder / "state"}, **run
    )


def play(sites, count):
    for _ in range(count):
        sites.server.open_round()
        for index, client in enumerate(sites.clients):
            submit(
                client.receive(
                    small_model(), lambda m, index=index: {"acc@1": m["bias"][0] + index}
                )
            )
        sites.server.close_round()


def curves(logs):
    (folder,) = logs.iterdir()
    events = EventAccumulator(str(folder)).Reload()
    return {
        tag: [(x.step, x.value) for x in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


def test_tensorboard_gets_every_round_once_even_those_before_it_was_named(tmp_path):
    for tracking in ({}, *[{"tensorboard": tmp_path / "logs"}] * 2):
        with tracked(tmp_path, tracking=tracking, config={"rate": 0.5}) as sites:
            play(sites, 1)
    found = curves(tmp_path / "logs")
    assert found["acc@1/median"] == [(0, 1), (1, 2), (2, 3)]
    assert found["acc@1/sites/site-2"] == [(0, 2), (1, 3), (2, 4)]
    assert found["server/validation_score"] == [(1, 0.25), (2, 0.5), (3, 0.75)]
    assert found["config/rate"] == [(1, 0.5), (2, 0.5), (3, 0.5)]


@pytest.mark.heavy
def test_mlflow_gets_one_run_across_restarts(tmp_path):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    client = pytest.importorskip("mlflow").MlflowClient(uri)
    for _ in range(2):
        with tracked(tmp_path, tracking={"mlflow": uri}) as sites:
            play(sites, 2)
    (run,) = client.search_runs([client.get_experiment_by_name("fedserve").experiment_id])
    history = client.get_metric_history(run.info.run_id, "acc_1/median")
    assert [(x.step, x.value) for x in history] == [(0, 1), (1, 2), (2, 3), (3, 4)]
    assert run.info.run_name.startswith("default-") and run.info.status == "FINISHED"


@pytest.mark.heavy
def test_a_trackers_password_stays_out_of_the_record_and_the_log(tmp_path, caplog):
    for tracking in ({}, {"mlflow": "nosuchstore://ada:hunter2@127.0.0.1/runs"}):
        with caplog.at_level(logging.INFO), tracked(tmp_path, tracking=tracking) as sites:
            play(sites, 1)
            (*changes,) = sites.server.history()[-1].changes
    assert [change.after for change in changes] == ["nosuchstore://ada@127.0.0.1/runs"]
    assert "will be tried again" in caplog.text and "hunter2" not in caplog.text


def test_a_broken_tracker_costs_no_round_and_catches_up_when_mended(tmp_path, caplog):
    (logs := tmp_path / "logs").write_text("a file in the folder's place")
    with (
        caplog.at_level(logging.WARNING),
        tracked(tmp_path, tracking={"tensorboard": logs}) as sites,
    ):
        play(sites, 3)
        wait_for(lambda: "will be tried again" in caplog.text)
        logs.unlink()
    assert len(curves(logs)["acc@1/median"]) == 3


def test_rounds_do_not_wait_for_on_round_nor_suffer_from_it(tmp_path, caplog):
    release, seen = threading.Event(), []

    def on_round(record):
        assert release.wait(60)
        seen.append((record.number, record.metrics["acc@1"]))
        record.clients.clear()
        raise SystemExit

    with tracked(tmp_path, replace(scored_task(), on_round=on_round)) as sites:
        play(sites, 3)
        assert seen == [] and [len(x.clients) for x in sites.server.history()] == [3] * 3
        release.set()
    assert seen == [(1, 1), (2, 2), (3, 3)] and "`on_round` fails for round 1" in caplog.text


def test_on_round_gets_the_final_evaluation_once_and_whole(tmp_path):
    seen = []
    with tracked(tmp_path, replace(scored_task(), on_round=seen.append), rounds=1) as sites:
        play(sites, 1)
        wait_for(lambda: seen)
        for client in sites.clients:
            client.receive(small_model(), lambda _: {"accuracy": 1})
    assert [(x.status, len(x.clients)) for x in seen] == [("committed", 3), ("evaluated", 3)]


def test_paths_count_from_the_configs_folder(tmp_path):
    text = '[run.tracking]\ntensorboard = "logs"\nmlflow = "sqlite:///mlflow.db"'
    (tmp_path / "fedserve.toml").write_text(text)
    tracking = load_config(tmp_path / "fedserve.toml").run[0].tracking
    assert (tracking.tensorboard, tracking.mlflow) == (
        tmp_path / "logs",
        f"sqlite:///{tmp_path}/mlflow.db",
    )
