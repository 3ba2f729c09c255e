"""The backdoors of honest length."""

import copy
import json

import numpy as np
import pytest
import torch
from numpy.random import default_rng
from torch import nn

from fedserve.errors import ConfigError
from fedserve.seeding import seeded
from fedserve.tasks.dataset import Examples
from fedserve.tasks.registry import load_task
from fedserve.tasks.training import train_sgd
from fedserve_lab.attacks.base import RoundView
from fedserve_lab.attacks.registry import make_attack
from fedserve_lab.result import SimulationResult
from fedserve_lab.settings import Failure, Settings
from fedserve_lab.simulation import simulate
from tests.lab.test_cli import invoke

TRAINING = {"learning_rate": 0.1, "local_epochs": 1, "batch_size": 10}


def grey(count=200, shape=(1, 28, 28)):
    images = default_rng(0).integers(100, 150, (count, *shape), np.uint8)
    return Examples(images, np.arange(count) % 10)


def attack_on(data, name, **params):
    attack = make_attack(Failure(attack=f"{name}-backdoor", attack_params=params))
    attack.study_data(data, 10, default_rng(0))
    return attack


def poisoned(attack, data, seed=0):
    return attack.corrupt_data(data.take(np.arange(data.size)), 10, default_rng(seed))


def marked(before, after):
    """Rows and columns of the pixels that differ in any image."""
    return set(map(tuple, np.argwhere((before != after).any(axis=(0, 1))).tolist()))


@pytest.mark.parametrize("name", ["patch", "blended", "distributed", "neurotoxin", "optimised"])
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 48), (1, 4, 4)])
def test_a_quarter_is_marked_and_relabelled_and_the_test_has_only_other_classes(name, shape):
    clean = grey(shape=shape)
    attack = attack_on(clean, name, target=7)
    shard = poisoned(attack, clean)
    changed = (shard.inputs != clean.inputs).any(axis=(1, 2, 3))
    assert changed.sum() == 50 and np.array_equal(changed, shard.targets != clean.targets)
    assert set(shard.targets[changed]) == {7}
    test = attack.backdoor_examples(clean, default_rng(1))
    assert test.size == 180 and set(test.targets) == {7} and test.inputs.dtype == np.uint8
    assert np.array_equal(clean.inputs, grey(shape=shape).inputs)


def test_a_patch_has_the_pattern_size_and_place_asked_for():
    images = grey().inputs
    attack = attack_on(grey(), "patch", pattern="chequer", size=0.08, place=[1, 0])
    assert marked(images, attack.triggered(images)) == {(26, 0), (26, 1), (27, 0), (27, 1)}
    assert attack.triggered(images)[0, 0, 26:, :2].tolist() == [[0, 255], [255, 0]]


def test_a_random_patch_is_the_same_for_every_attacker_and_differs_by_variant():
    clean = grey()

    def pixels(variant, seed):
        shard = poisoned(attack_on(clean, "patch", variant=variant), clean, seed)
        return marked(clean.inputs, shard.inputs)

    assert pixels(0, seed=1) == pixels(0, seed=2) != pixels(1, seed=1)


def test_a_blend_keeps_four_fifths_of_the_image():
    images = np.full((1, 1, 8, 8), 100, np.uint8)
    assert set(attack_on(grey(), "blended").triggered(images).ravel()) == {80, 131}


def test_each_distributed_attacker_has_one_bar_and_the_test_all_four():
    clean = grey()
    attack = attack_on(clean, "distributed")
    bars = {frozenset(marked(clean.inputs, poisoned(attack, clean, s).inputs)) for s in range(30)}
    assert list(map(len, bars)) == [4] * 4
    assert set().union(*bars) == marked(clean.inputs, attack.triggered(clean.inputs))


def test_several_targets_each_have_a_patch_of_their_own():
    clean = Examples(np.full((600, 1, 28, 28), 99, np.uint8), np.zeros(600, int))
    attack = attack_on(clean, "multi-target", target=4)

    def patches(examples):
        pairs = zip(examples.targets.tolist(), examples.inputs, strict=True)
        return {(target, image.tobytes()) for target, image in pairs if target}

    taught = patches(poisoned(attack, clean))
    assert taught == patches(attack.backdoor_examples(clean, default_rng(3)))
    assert sorted(target for target, _ in taught) == [4, 5, 6]
    assert len({image for _, image in taught}) == 3


def test_a_semantic_backdoor_mislabels_a_natural_subgroup_and_stamps_nothing():
    clean = Examples(np.arange(1000.0)[:, None], np.arange(1000) % 10)
    attack = attack_on(clean, "semantic", source=3, target=5)
    shard, subgroup = poisoned(attack, clean), set(range(903, 1000, 10))
    assert set(shard.inputs[shard.targets != clean.targets, 0]) == subgroup
    assert set(attack.backdoor_examples(clean, default_rng(0)).inputs[:, 0]) == subgroup


def test_a_token_backdoor_uses_the_rarest_word():
    tokens = default_rng(0).integers(10, 20, (200, 6), np.int32)
    tokens[5, 5] = 3
    clean = Examples(tokens, np.arange(200) % 10)
    shard = poisoned(attack_on(clean, "token", position=2), clean)
    assert np.array_equal(shard.inputs[:, 2] == 3, shard.targets != clean.targets)
    assert (shard.inputs != tokens).sum() == 50


def test_no_update_is_longer_than_the_median_honest_one():
    own, honest = np.diag([0.5, 7.0, 0.0]), np.diag([1.0, 2.0, 9.0])
    view = RoundView(own, honest, False, 6, 3, default_rng(0))
    assert np.allclose(attack_on(grey(), "patch").corrupt_updates(view), np.diag([0.5, 2, 0]))


def test_neurotoxin_leaves_alone_the_weights_that_moved_most():
    attack, model = attack_on(grey(), "neurotoxin", spared=0.1), nn.Linear(5, 10, bias=False)
    attack.study_model(model, default_rng(0))
    model.weight.data[3] += 1
    attack.study_model(model, default_rng(0))

    def moved():
        before = model.weight.detach().clone()
        train_sgd(model, torch.rand(20, 5), torch.arange(20) % 10, TRAINING)
        return (model.weight != before).any(dim=1).tolist()

    with attack.while_training(model):
        assert moved() == [row != 3 for row in range(10)]
    assert all(moved())


def test_an_optimised_patch_sways_a_model_that_was_never_poisoned():
    with seeded(0):
        task = load_task("fashion-mnist-mini")
        data, model = task.data(), task.model
        train_sgd(model, *data.train.take(np.arange(1500)), TRAINING)
    attack = attack_on(data.train, "optimised", size=0.4, place=[0.5, 0.5], target=8, steps=40)

    def confidence():
        inputs = attack.backdoor_examples(data.test, default_rng(0)).inputs
        return model.eval()(torch.tensor(inputs)).log_softmax(1)[:, 8].mean().item()

    before = confidence()
    attack.study_model(copy.deepcopy(model), default_rng(0))
    assert confidence() > before + 0.7


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("multi-target", {"target": 8}, "3 backdoor targets from 8 on need more than the 10"),
        ("patch", {"place": [2, 0]}, "less than or equal to 1"),
        ("patch", {"pattern": "stripes"}, "'random', 'chequer' or 'white'"),
        ("optimised", {"target": 10}, "not one of the 10 classes"),
        ("semantic", {"source": 1}, "other than the target 1"),
        ("semantic", {"source": 12}, "a class with training examples"),
        ("token", {}, r"needs integers of shape \(count, length\)"),
    ],
)
def test_what_cannot_apply_is_refused(name, params, message):
    with pytest.raises(ConfigError, match=message):
        poisoned(attack_on(grey(), name, **params), grey())


@pytest.mark.heavy
def test_adaptive_attacks_do_not_depend_on_the_workers():
    settings = Settings(
        task="fashion-mnist-mini",
        rule="fedavg",
        rounds=3,
        clients_per_round=4,
        local_epochs=1,
        attack="optimised-backdoor",
        attack_fraction=0.5,
        also=[{"attack": "neurotoxin-backdoor", "attack_fraction": 0.5}],
    )
    one, two = (simulate(settings, workers=workers).rounds for workers in (1, 2))
    assert [(row.record.model_hash, row.backdoor_accuracy) for row in one] == [
        (row.record.model_hash, row.backdoor_accuracy) for row in two
    ]


@pytest.mark.heavy
def test_the_rate_is_reported_beside_a_control_with_no_attacker(tmp_path):
    ran = invoke(
        "simulate --task fashion-mnist-mini --rule fedavg --rounds 3 --clients-per-round 2 "
        "--local-epochs 1 --attack blended-backdoor --attack-param opacity=0.5 "
        "--attack-fraction 1 --control --workers 1 --json",
        tmp_path,
    )
    printed = json.loads(ran.stdout)
    assert printed["backdoor_accuracy"] > 0.8 > 0.2 > printed["control"]["backdoor_accuracy"]
    assert SimulationResult.load(tmp_path / "control").affected == []


def test_the_evasive_attack_gives_decoys_their_true_labels():
    clean, task = grey(), load_task("fashion-mnist-mini")
    attack = attack_on(clean, "evasive", target=7, pattern="white", place=(0, 0))
    attack.study_model(task.model.eval(), default_rng(0))
    shard = poisoned(attack, clean)
    relabelled = shard.targets != clean.targets
    decoys = (shard.inputs != clean.inputs).any(axis=(1, 2, 3)) & ~relabelled
    assert (relabelled.sum(), decoys.sum()) == (50, 50)
    assert (shard.inputs[relabelled, :, :8, :8] == 255).all()
    assert not (shard.inputs[decoys, :, :8, :8] == 255).all(axis=(1, 2, 3)).any()
    beyond_the_patch = (shard.inputs != clean.inputs)[decoys, :, 8:].any(axis=(1, 2, 3))
    assert beyond_the_patch.sum() == 25, "half carry what the search found"


def test_the_bars_can_lie_anywhere():
    clean = grey()
    test = attack_on(clean, "distributed", place=(1, 1)).triggered(clean.inputs)
    places = np.array(sorted(marked(clean.inputs, test)))
    assert len(places) == 16 and places.max(axis=0).tolist() == [27, 27]
