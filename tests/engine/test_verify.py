"""What is committed has been checked as a whole, and the score on record is its own."""

import numpy as np
import pytest
import torch
from torch import nn

import fedserve
from tests.engine import masked
from tests.engine.masked import Masked, make_task, play, score_of
from tests.server.harness import federation, small_model

VALIDATING = ["guard", "ensemble", "fltrust"]


def zero_the_mask(model):
    model.mask.zero_()


def assert_true_score(sites, record):
    assert record.status == "committed"
    assert record.validation_score == pytest.approx(score_of(sites.server.weights()), rel=1e-5)


@pytest.mark.parametrize("rule", VALIDATING)
def test_harmful_integers_are_withheld_and_their_senders_named(rule):
    with federation(4, Masked, make_task(), rule=rule) as sites:
        record = play(sites, zero_the_mask, zero_the_mask)
        assert sites.server.weights()["mask"].all()
        assert_true_score(sites, record)
    assert "'mask', from site-0, site-1" in record.withheld and record.withheld in record.alert


def test_of_two_integer_changes_the_helpful_one_is_applied():
    def mend_and_ruin(model):
        model.mask.fill_(True)
        model.order.zero_()

    task = make_task()
    task.model.mask[-1] = False
    task.model.weight.data[1] = torch.arange(1.0, masked.FEATURES + 1)
    with federation(3, Masked, task, rule="ensemble") as sites:
        record = play(sites, *[mend_and_ruin] * 3)
        weights = sites.server.weights()
        assert_true_score(sites, record)
    assert weights["mask"].all() and weights["order"].tolist() == list(range(masked.FEATURES))
    assert "'order'" in record.withheld and "'mask'" not in record.withheld


@pytest.mark.parametrize("rule", ["median", "fedavg"])
def test_a_rule_that_does_not_validate_keeps_its_definition_and_records_the_truth(rule):
    with federation(4, Masked, make_task(), rule=rule) as sites:
        record = play(sites, zero_the_mask, zero_the_mask)
        assert not sites.server.weights()["mask"].any()
        assert_true_score(sites, record)


def test_batch_counters_cost_no_validation_and_never_go_negative():
    def make_model():
        return nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2))

    def evaluate(model):
        passes.append(1)
        return 0.5

    passes = []
    task = fedserve.Task(make_model(), evaluate=evaluate)
    with federation(3, make_model, task, rule="ensemble") as sites:
        for count in (7, -1):
            for round_, model in zip(sites.open(), sites.models, strict=True):
                model[0].num_batches_tracked.fill_(count)
                round_.submit(1, np.ones_like(round_.update()))
            passes.clear()
            assert sites.server.close_round().withheld is None and len(passes) == 1
            assert sites.server.weights()["0.num_batches_tracked"] == 7


@pytest.mark.parametrize("optimizer", ["fedavgm", "fedadam", "fedyogi"])
@pytest.mark.parametrize("rule", [*VALIDATING, "median"])
def test_the_score_is_that_of_the_model_after_the_optimisers_step(rule, optimizer):
    with federation(4, Masked, make_task(), rule=rule, optimizer=optimizer) as sites:
        for _ in range(3):
            assert_true_score(sites, play(sites))


def test_a_harmful_optimiser_step_gives_way_to_the_rules_own_update():
    task = fedserve.Task(small_model(), evaluate=lambda model: -abs(model["bias"][0] - 2))
    with federation(3, task=task, optimizer="fedavgm") as sites:
        assert sites.play([1, 1, 1]).withheld is None
        record = sites.play([1, 1, 1])  # with momentum, it would overshoot to 2.9
        assert (sites.server.weights()["bias"] == 2).all()
    assert record.validation_score == 0 and "the optimiser's step" in record.withheld


def test_racing_records_the_score_of_a_full_pass():
    inputs, targets = masked.examples(1, 6000)
    task = fedserve.Task(Masked(), validation=(inputs, targets))
    with federation(5, Masked, task, rule="ensemble", rule_params={"racing": True}) as sites:
        record = play(sites, *[lambda model: model.weight.data.mul_(-9)] * 2)
        weights = {name: torch.tensor(values) for name, values in sites.server.weights().items()}
    outputs = inputs @ weights["weight"].T + weights["bias"]
    assert record.validation_score == (outputs.argmax(1) == targets).sum().item() / 6000


@pytest.mark.parametrize("rule", ["fedavg", "median", "krum", "foolsgold"])
def test_a_round_that_changes_nothing_is_not_committed(rule):
    with federation(5, rule=rule, optimizer="fedavgm") as sites:
        assert sites.play([1, -2, 3, 4, 5]).status == "committed"
        before = sites.server.weights()
        assert sites.play([0] * 5).status == "abandoned"
        assert (sites.server.weights()["bias"] == before["bias"]).all()
