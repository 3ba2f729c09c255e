"""SCAFFOLD on quadratic losses, whose joint minimum is known and is not where FedAvg ends."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from fedserve.store.reader import RunReader
from fedserve_lab.settings import Settings
from fedserve_lab.simulation import simulate
from tests.server.harness import federation

CURVATURES = np.array([[1.0, 4], [2, 1], [4, 2], [1, 1], [3, 3]], np.float32)
MINIMA = np.array([[2.0, -1], [1, 2], [-2, 1], [2, 2], [-1, -2]], np.float32)
JOINT_MINIMUM = (CURVATURES * MINIMA).sum(0) / CURVATURES.sum(0)
RATE, STEPS = 0.05, 10


def with_numpy(model, site, round_):
    for _ in range(STEPS):
        model["weight"] -= RATE * CURVATURES[site] * (model["weight"] - MINIMA[site])
        round_.correct(RATE)


def with_torch(momentum):
    def train(model, site, round_):
        optimiser = torch.optim.SGD(model.parameters(), RATE * (1 - momentum), momentum)
        for _ in range(STEPS):
            optimiser.zero_grad()
            gaps = model.weight - torch.tensor(MINIMA[site])
            (torch.tensor(CURVATURES[site]) * gaps.square() / 2).sum().backward()
            optimiser.step()

    return train


def arrays():
    return {"weight": np.zeros((1, 2), np.float32)}


def module():
    return nn.Linear(2, 1, bias=False)


def play(sites, train=with_numpy):
    for name in sites.server.open_round().selected:
        site = int(name.removeprefix("site-"))
        round_ = sites.clients[site].receive(sites.models[site])
        train(sites.models[site], site, round_)
        round_.submit(1)
    return sites.server.close_round()


def error(sites):
    return np.abs(sites.server.weights()["weight"] - JOINT_MINIMUM).max()


@pytest.mark.parametrize(
    ("make_model", "train", "per_round"),
    [
        (arrays, with_numpy, 5),
        (arrays, with_numpy, 3),
        (module, with_torch(0), 5),
        (module, with_torch(0.5), 5),
    ],
)
def test_it_reaches_the_joint_minimum_that_fedavg_misses(make_model, train, per_round):
    errors = []
    for scaffold in (False, True):
        with federation(
            5, make_model, rule="fedavg", scaffold=scaffold, clients_per_round=per_round
        ) as sites:
            for _ in range(15 * 5 // per_round):
                play(sites, train)
            errors.append(error(sites))
    assert errors[0] > 0.1 and errors[1] < errors[0] / 8


def variates(state_dir):
    with RunReader(state_dir / "runs/default") as stored:
        keys = [key for key in stored.contents() if key.startswith("rule/scaffold/")]
        number = stored.checkpoint().round
        return {key.rpartition("/")[2]: stored.blob(key, number)["vector"] for key in keys}


def test_the_variates_follow_the_definition_and_outlive_a_restart(tmp_path):
    weight, own = np.zeros(2), np.zeros((5, 2))
    for _ in range(3):
        with federation(
            5, arrays, settings={"state_dir": tmp_path}, rule="fedavg", scaffold=True
        ) as sites:
            play(sites)
        local, corrections = np.tile(weight, (5, 1)), own.mean(0) - own
        for _ in range(STEPS):
            local -= RATE * (CURVATURES * (local - MINIMA) + corrections)
        own, weight = -corrections - (local - weight) / (STEPS * RATE), local.mean(0)
    stored = variates(tmp_path)
    np.testing.assert_allclose([stored[f"site-{site}"] for site in range(5)], own, atol=1e-4)
    np.testing.assert_allclose(stored["mean"], own.mean(0), atol=1e-4)


@pytest.mark.parametrize("rule", ["screened-mean", "median", "trimmed-mean", "multi-krum"])
def test_an_update_that_the_rule_leaves_out_does_not_reach_the_others(rule, tmp_path):
    def hostile(model, site, round_):
        with_numpy(model, site, round_)
        model["weight"] += 1000 * (site == 4)

    with federation(5, arrays, settings={"state_dir": tmp_path}, rule=rule, scaffold=True) as sites:
        for _ in range(5):
            play(sites, hostile)
    stored = variates(tmp_path)
    assert "site-4" not in stored and np.abs(stored["mean"]).max() < 3


def test_a_false_step_sum_has_a_bounded_pull(tmp_path):
    def lying(model, site, round_):
        if site == 4:
            model["weight"] += 0.1
            return round_.correct(1e-20)
        with_numpy(model, site, round_)

    with federation(
        5, arrays, settings={"state_dir": tmp_path}, rule="fedavg", scaffold=True
    ) as sites:
        play(sites, lying)
    assert np.abs(variates(tmp_path)["mean"]).max() < 5


def test_a_dict_of_torch_parameters_is_followed_too():
    def train(parameters, site, round_):
        with_torch(0)(SimpleNamespace(**parameters, parameters=parameters.values), site, round_)

    with federation(
        5, lambda: dict(module().named_parameters()), rule="fedavg", scaffold=True
    ) as sites:
        for _ in range(15):
            play(sites, train)
        assert error(sites) < 0.01


def test_the_operator_hears_if_no_site_applies_it():
    with federation(3, scaffold=True) as sites:
        assert "round_.correct(learning_rate)" in sites.play([1, 1, 1]).alert


def test_steps_after_the_submit_are_left_alone():
    with federation(5, module, rule="fedavg", scaffold=True) as sites:
        for _ in range(2):
            play(sites, with_torch(0))
        model = sites.models[0]
        model.zero_grad()
        before = model.weight.detach().clone()
        torch.optim.SGD(model.parameters(), 1).step()
        assert torch.equal(model.weight, before)


@pytest.mark.heavy
def test_in_the_lab_it_beats_fedavg_under_label_skew():
    given = {"task": "bench.differing_sites:garments", "clients": 10, "non_iid": 1, "rounds": 12}
    plain, corrected = (
        simulate(Settings(**given, rule="fedavg", scaffold=scaffold, evaluate_every=0), workers=1)
        for scaffold in (False, True)
    )
    assert corrected.final_accuracy > plain.final_accuracy + 0.05
