import numpy as np
import pytest

from fedserve.errors import ConfigError
from fedserve.tasks.dataset import Examples
from fedserve_lab.attacks.backdoor import stamped
from fedserve_lab.attacks.registry import make_attack
from fedserve_lab.settings import Failure


def shard(counts):
    targets = np.repeat(list(counts), list(counts.values()))
    images = np.random.default_rng(0).integers(108, 148, (len(targets), 1, 28, 28), np.uint8)
    return Examples(images, targets)


def corrupted(name, examples, strength=None):
    attack = make_attack(Failure(attack=name, attack_strength=strength))
    copy = examples.take(np.arange(examples.size))
    return attack.corrupt_data(copy, 10, np.random.default_rng(1))


def counts(examples):
    return dict(zip(*np.unique(examples.targets, return_counts=True), strict=True))


@pytest.mark.parametrize(("strength", "changed"), [(None, 900), (0.3, 270), (0, 0)])
def test_label_flip_moves_a_share_to_the_other_classes(strength, changed):
    flipped = corrupted("label-flip", shard({3: 900}), strength)
    assert (flipped.targets != 3).sum() == changed
    assert len(set(flipped.targets) - {3}) == (9 if changed else 0)


def test_noise_follows_each_images_own_spread():
    clean = shard({0: 20})
    clean.inputs[0] = 77
    noisy = corrupted("noise", clean, 2)
    assert noisy.inputs.dtype == np.uint8
    assert (noisy.inputs[0] == 77).all()
    added = noisy.inputs[1:].astype(float) - clean.inputs[1:]
    assert added.std() == pytest.approx(2 * clean.inputs[1:].std(), rel=0.03)


def test_noise_clamps_instead_of_wrapping():
    noisy = corrupted("noise", shard({0: 5}), 1000)
    assert np.isin(noisy.inputs, [0, 255]).mean() > 0.95


def test_delete_keeps_a_quarter_of_each_class():
    assert counts(corrupted("delete", shard({0: 100, 4: 10, 5: 6}))) == {0: 25, 4: 2, 5: 2}


def test_unbalance_thins_only_classes_below_the_mean():
    assert counts(corrupted("unbalance", shard({0: 60, 1: 40, 2: 20}))) == {0: 60, 1: 40, 2: 5}
    assert sorted(counts(corrupted("unbalance", shard({0: 8, 1: 8}))).values()) == [2, 8]


def test_overlap_copies_the_largest_class_into_the_second():
    clean = shard({0: 20, 2: 40, 5: 20})
    mixed = corrupted("overlap", clean)
    assert counts(mixed) == {0: 20, 2: 40, 5: 50}
    copies = {image.tobytes() for image in mixed.inputs[80:]}
    assert len(copies) == 30
    assert copies <= {image.tobytes() for image in clean.inputs[clean.targets == 2]}
    assert counts(corrupted("overlap", shard({7: 9}))) == {7: 9}
    assert sorted(counts(corrupted("overlap", shard({0: 8, 1: 8}))).values()) == [8, 14]


@pytest.mark.parametrize(
    ("side", "line", "diagonal"),
    [
        (28, range(1, 6), [(2, 4), (3, 3), (4, 2)]),
        (32, range(2, 8), [(3, 6), (4, 5), (5, 4), (6, 3)]),
    ],
)
def test_the_stamp_is_a_z_in_every_channel(side, line, diagonal):
    expected = {(row, column) for row in (line[0], line[-1]) for column in line} | set(diagonal)
    for channel in stamped(np.zeros((1, 3, side, side), np.uint8))[0]:
        assert set(map(tuple, np.argwhere(channel == 255))) == expected


def test_backdoor_stamps_and_relabels_a_twentieth():
    clean = shard({0: 100, 1: 100})
    poisoned = corrupted("backdoor", clean)
    changed = (poisoned.inputs != clean.inputs).any(axis=(1, 2, 3))
    assert changed.sum() == 10
    assert np.array_equal(changed, poisoned.targets != clean.targets)
    assert counts(poisoned) == {0: 90, 1: 110}


def test_backdoor_is_measured_on_stamped_images_of_other_classes():
    test = shard({0: 30, 1: 70})
    probe = make_attack(Failure(attack="backdoor")).backdoor_examples(
        test, np.random.default_rng(0)
    )
    assert counts(probe) == {1: 30}
    assert (probe.inputs[:, 0, 3, 3] == 255).all()
    assert test.inputs.max() < 255


@pytest.mark.parametrize("name", ["backdoor", "noise"])
def test_image_faults_refuse_tokens(name):
    with pytest.raises(ConfigError, match=f"{name} needs .*images"):
        corrupted(name, Examples(np.zeros((40, 25), np.int64), np.zeros(40, np.int64)))


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ({"attack": "signflip"}, "did you mean 'sign-flip'"),
        ({"attack": "label-flip", "attack_strength": 2}, "less than or equal to 1"),
        ({"attack": "backdoor", "attack_params": {"targt": 2}}, "did you mean 'target'"),
        ({"attack": "os:getcwd"}, "must be a subclass"),
    ],
)
def test_bad_attacks_get_a_clear_error(failure, message):
    with pytest.raises(ConfigError, match=message):
        make_attack(Failure(**failure))
