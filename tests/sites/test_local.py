"""Tensors that each site keeps to itself."""

import copy
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import fedserve
from bench.differing_sites import scanner_shift
from fedserve.seeding import seeded
from fedserve.tasks.training import train_sgd
from tests.server.harness import federation

CONFIG = {"learning_rate": 0.1, "local_epochs": 2, "batch_size": 20}


def make_model(classes=2):
    parts = {"body": nn.Linear(4, 8), "bn": nn.BatchNorm1d(8), "relu": nn.ReLU()}
    return nn.Sequential(OrderedDict(**parts, head=nn.Linear(8, classes)))


def scanned(seed, count=200):
    """Each seed's scanner has a gain and an offset of its own."""
    points = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return (1 + seed) * points + 5 * seed, (points.sum(1) > 0).long()


def make_task():
    with seeded(0):
        return fedserve.Task(make_model(), scanned(2, 300), train=train_sgd, config=CONFIG)


def play(sites, factors=(1, 1, 1, 1)):
    for index, round_ in enumerate(sites.open()):
        with seeded(round_.number):
            train_sgd(sites.models[index], *scanned(index + 4 * (index == 2)), CONFIG)
        round_.submit(200, factors[index] * round_.update())
    return sites.server.close_round()


def test_they_are_never_sent_overwritten_or_exported_and_may_differ_in_shape():
    with federation(3, make_model, local=["head.*", "bn.*"]) as sites:
        sites.models[0] = make_model(classes=5)
        before = [copy.deepcopy(model.state_dict()) for model in sites.models]
        assert [len(round_.update()) for round_ in sites.open()] == [4 * 8 + 8] * 3
        weights = sites.server.weights()
    assert weights.keys() == {"body.weight", "body.bias"}
    for model, own in zip(sites.models, before, strict=True):
        fedserve.load_weights(model, weights, local=["head.*", "bn.*"])
        for name, tensor in model.state_dict().items():
            assert np.array_equal(tensor, weights.get(name, own[name]))


def test_under_fedbn_guard_scores_with_statistics_of_its_own_and_names_an_attacker():
    with seeded(1), federation(4, make_model, make_task(), local=["bn.*"]) as sites:
        records = [play(sites, (1, 1, 1, -100 if number > 5 else 1)) for number in range(10)]
    assert records[-1].rule == "guard" and records[-1].validation_score > 0.9
    assert [client.standing == "trusted" for client in records[-1].clients] == [True] * 3 + [False]


def test_with_personal_heads_the_default_rule_needs_no_validation(caplog):
    with seeded(1), federation(4, make_model, make_task(), local=["head.*", "bn.*"]) as sites:
        records = [play(sites, (1, 1, 1, -20)) for _ in range(8)]
        inputs, targets = scanned(0)
        assert (sites.models[0].eval()(inputs).argmax(1) == targets).float().mean() > 0.9
    assert "only the sites train head." in caplog.text
    assert {(x.rule, x.validation_score, x.clients[3].weight) for x in records} == {
        ("screened-mean", None, 0)
    }


@pytest.mark.parametrize(
    ("local", "message"),
    [(["nose.*"], "matches no tensor"), (["*"], "but local ones"), (["a"], "is tied to 'b'")],
)
def test_a_pattern_that_cannot_work_is_refused(local, message):
    model = dict.fromkeys("ab", np.zeros(2, np.float32)) | {"c": np.zeros(2, np.float32)}
    with (
        pytest.raises(fedserve.ConfigError, match=message),
        federation(1, lambda: model, local=local),
    ):
        pass


def test_a_run_from_a_weights_file_resumes_with_them(tmp_path):
    torch.save(make_model().state_dict(), tmp_path / "start.pt")
    run = {"weights": tmp_path / "start.pt", "local": ["head.*"], "clients_per_round": 1}
    for _ in range(2):
        with (
            fedserve.Server(run, state_dir=tmp_path / "state") as server,
            fedserve.Client(server.address, "a") as client,
        ):
            assert len(client.receive(make_model(classes=3)).update()) == 72


def test_fedbn_beats_shared_batchnorm_under_scanner_shift():
    assert scanner_shift(0, "default", local=True) > scanner_shift(0, "default", local=False) + 0.05
