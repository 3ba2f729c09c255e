"""Warm starts, the best model and early stopping."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from torch import nn

import fedserve
from tests.ops.harness import cli, submit
from tests.server.harness import federation, small_model
from tests.store.runs import stored

KEEP_FEW = {"keep_checkpoints": 2, "keep_milestones": False, "rule": "fedavg"}


def nearness(model):
    """Each round adds 1, so the model of round 3 is the best."""
    return -abs(float(model["bias"][0]) - 3)


def served(folder, evaluate=nearness, **run):
    return federation(
        3,
        task=fedserve.Task(small_model(), evaluate=evaluate),
        settings={"state_dir": folder},
        **KEEP_FEW | run,
    )


def best_round(folder):
    report = json.loads(cli("export", folder, folder / "best.safetensors", "--best", "--json"))
    return report["round"], load_file(folder / "best.safetensors")["bias"][0]


def state(sites):
    return sites.server.app.host.runs["default"].state


def test_the_best_model_is_kept_through_restarts_and_a_rollback(tmp_path):
    for _ in range(2):
        with served(tmp_path) as sites:
            for _ in range(4):
                sites.play([1, 1, 1])
    with stored(tmp_path) as run:
        assert run.kept_rounds() == [3, 7, 8]
    assert best_round(tmp_path) == (3, 3)
    cli("rollback", tmp_path, "--round", 7)
    assert best_round(tmp_path) == (3, 3)


def test_it_stops_early_stays_stopped_and_can_be_given_more_patience(tmp_path):
    with served(tmp_path, early_stop_rounds=2) as sites:
        for _ in range(5):
            assert state(sites) == "running"
            sites.play([1, 1, 1])
        assert "finished early" in cli("status", tmp_path)
        assert sites.clients[0].receive(small_model()) is None
    with served(tmp_path, early_stop_rounds=2) as sites:
        assert state(sites) == "finished"
        cli("run", "set", "early_stop_rounds=3", "-c", tmp_path)
        assert sites.play([1, 1, 1]).number == 6 and state(sites) == "finished"


def evaluated_round(sites, evaluate, count=3):
    sites.server.open_round()
    for index, client in enumerate(sites.clients):
        submit(client.receive(small_model(), evaluate if index < count else None))
    return sites.server.close_round()


@pytest.mark.parametrize(
    ("name", "sign", "run"),
    [
        ("accuracy", 1, {}),
        ("val_loss", -1, {}),
        ("f1", 1, {"best_by": "f1"}),
        ("gap", -1, {"lower_is_better": ["gap"]}),
    ],
)
def test_by_a_site_metric_it_is_the_model_that_the_sites_evaluated(tmp_path, name, sign, run):
    with served(tmp_path, None, early_stop_rounds=2, **run) as sites:
        while state(sites) == "running":
            number = evaluated_round(sites, lambda model: {name: sign * nearness(model)}).number
            assert number <= 6
        assert (number, best_round(tmp_path)) == (6, (3, 3))
        for client in sites.clients:
            client.receive(small_model(), lambda _: {name: sign})
    assert best_round(tmp_path) == (6, 6), "the final model's evaluation counts"
    with served(tmp_path, None, early_stop_rounds=2, **run) as sites:
        assert state(sites) == "finished"


def test_one_site_cannot_choose_the_best_model(tmp_path):
    with served(tmp_path, None) as sites:
        evaluated_round(sites, lambda _: {"accuracy": 1}, count=1)
    with pytest.raises(fedserve.ConfigError, match="no kept model has a score"):
        best_round(tmp_path)


def test_a_metric_that_nobody_reports_raises_an_alert(tmp_path):
    with served(tmp_path, None, best_by="acuracy") as sites:
        assert "report are: accuracy" in evaluated_round(sites, lambda _: {"accuracy": 1}).alert


def test_a_warm_start_is_the_first_model_and_may_stay_the_best(tmp_path):
    save_file(
        {name: x + 3 for name, x in small_model().items()}, start := tmp_path / "start.safetensors"
    )
    for _ in range(2):
        with served(tmp_path / "state", weights=start) as sites:
            sites.play([1, 1, 1])
            sites.play([1, 1, 1])
            latest = sites.server.weights()["bias"][0]
        start.unlink(missing_ok=True)
    assert (latest, best_round(tmp_path / "state")) == (7, (0, 3))


def adapted():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[0].requires_grad_(False)
    return model


def test_a_warm_start_needs_only_what_is_trained_and_leaves_the_tasks_model_alone(tmp_path):
    task = fedserve.Task(adapted())
    torch.save({"1.weight": torch.ones(2, 2), "1.bias": torch.ones(2)}, tmp_path / "start.pt")
    with fedserve.Server({"weights": tmp_path / "start.pt"}, task=task) as server:
        weights = server.weights()
    assert (weights["1.weight"] == 1).all() and not (task.model[1].weight == 1).all()
    assert np.array_equal(weights["0.weight"], task.model[0].weight)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"1.weight": torch.ones(2, 2)}, "has '1.bias', which the file has not"),
        (
            {"1.weight": torch.ones(3, 2), "1.bias": torch.ones(2)},
            r"\(2, 2\), but the file has \(3, 2\)",
        ),
        ({"1.weight": torch.ones(2, 2), "1.bias": torch.ones(2) * torch.nan}, "NaN"),
    ],
)
def test_a_warm_start_that_does_not_fit_is_refused(tmp_path, tensors, message):
    torch.save(tensors, tmp_path / "start.pt")
    server = fedserve.Server({"weights": tmp_path / "start.pt"}, task=fedserve.Task(adapted()))
    with pytest.raises(fedserve.ConfigError, match=message), server:
        pass
