"""An exception that an update causes costs that update. The task's own is reported as such."""

import sys

import numpy as np
import pytest
from torch.nn.functional import binary_cross_entropy, cross_entropy

import fedserve
from fedserve.errors import TaskError
from tests.engine import masked
from tests.engine.masked import Masked, make_task, play
from tests.server.harness import federation, small_model


def huge(model):
    model.weight.data.fill_(1e30)


def blamed(record):
    return [row.client_id for row in record.clients if "on its own" in (row.reason or "")]


@pytest.mark.parametrize("rule", ["ensemble", "fedavg"])
def test_one_huge_update_under_binary_cross_entropy_costs_only_its_sender(rule):
    def evaluate(model):
        inputs, targets = masked.HELD_OUT
        odds = model(inputs)[:, 1].exp()
        return -float(binary_cross_entropy(odds / (1 + odds), targets.float()).detach())

    with federation(4, Masked, fedserve.Task(Masked(), evaluate=evaluate), rule=rule) as sites:
        for _ in range(2):
            record = play(sites, huge)
            assert record.status == "committed" and blamed(record) == ["site-0"]
        assert np.abs(sites.server.weights()["weight"]).max() < 1
    assert "the task's `evaluate` fail: RuntimeError" in record.clients[0].reason


@pytest.mark.parametrize(
    "fail", [lambda: 1 / 0, lambda: {}["key"], lambda: sys.exit(3), lambda: next(iter(()))]
)
def test_no_kind_of_exception_escapes(fail):
    def evaluate(model):
        return fail() if model["bias"][0] > 100 else float(model["bias"][0])

    with federation(4, task=fedserve.Task(small_model(), evaluate=evaluate)) as sites:
        record = sites.play([1, 1, 1e9, 1])
        assert (sites.server.weights()["bias"] == 1).all() and blamed(record) == ["site-2"]


@pytest.mark.parametrize("rule", ["guard", "ensemble", "fltrust", "median", "fedavg"])
def test_integers_that_break_the_forward_pass_never_commit(rule):
    with federation(7, Masked, make_task(), rule=rule, min_clients=3) as sites:
        record = play(sites, *[lambda model: model.order.fill_(-99)] * 4)
        assert sites.server.weights()["order"].tolist() == list(range(masked.FEATURES))
    assert record.status == "committed"
    assert blamed(record) == ["site-0", "site-1", "site-2", "site-3"]


def test_a_loss_that_raises_on_a_candidate_does_not_stop_guard():
    def loss(outputs, targets):
        assert outputs.abs().max() < 1e3
        return cross_entropy(outputs, targets)

    with federation(4, Masked, make_task(loss=loss)) as sites:
        record = play(sites, huge)
    assert (record.rule, record.status, record.clients[0].weight) == ("guard", "committed", 0)


def test_an_update_that_would_overflow_the_optimiser_costs_only_its_sender():
    with federation(4, rule="fedavg", optimizer="fedadam") as sites:
        record = sites.play([1, 1e30, 1, 1])
    assert record.status == "committed" and blamed(record) == ["site-1"]


def test_momentum_cannot_carry_one_update_on_until_every_round_fails():
    def evaluate(model):
        assert model["bias"][0] < 100
        return 0.0

    task = fedserve.Task(small_model(), evaluate=evaluate)
    with federation(3, task=task, rule="fedavg", optimizer="fedavgm") as sites:
        sites.play([1, 1, 268])
        record = sites.play([1, 1, 1])
        assert sites.server.weights()["bias"] == pytest.approx(91)
    assert "momentum" in record.withheld and not blamed(record)


@pytest.mark.parametrize("rule", ["guard", "ensemble", "median"])
def test_code_that_fails_on_the_committed_model_is_the_tasks_fault(rule, tmp_path):
    def metric(outputs, targets):
        return masked.metric(outputs, targets) * float(scale.read_text())

    (scale := tmp_path / "scale").write_text("1")
    with federation(3, Masked, make_task(metric=metric), rule=rule) as sites:
        play(sites)
        scale.unlink()
        with pytest.raises(TaskError, match=r"the fault is the task's.*FileNotFoundError"):
            play(sites)
        assert [record.status for record in sites.server.history()] == ["committed"]


def test_a_train_that_breaks_later_is_the_tasks_fault():
    def train(model, inputs, targets, config):
        masked.train(model, inputs, targets, settings["recipe"])

    settings = {"recipe": {}}
    with federation(3, Masked, make_task(train=train)) as sites:
        settings.clear()
        record = play(sites)  # guard goes on without that clue
        assert record.status == "committed" and "`train` fails on the last" in record.alert
        assert not any(client.reason for client in record.clients)
    settings["recipe"] = {}
    with federation(3, Masked, make_task(train=train), rule="fltrust") as sites:
        settings.clear()
        with pytest.raises(TaskError, match=r"`train` fails on the last committed model.*KeyError"):
            play(sites)
