import numpy as np
import pytest
from scipy.spatial.distance import cdist

import fedserve
from fedserve_lab.attacks import RoundView
from fedserve_lab.attacks.registry import BUILT_IN, make_attack
from fedserve_lab.settings import Failure

_rng = np.random.default_rng(0)
HONEST, OWN = np.split((_rng.normal(size=(10, 400)) + _rng.normal(size=400)).astype("f4"), [7])
MEAN, SPREAD = HONEST.mean(axis=0), HONEST.std(axis=0, ddof=1)


def crafted(name, strength=None, known=HONEST, own=OWN, n=10, **params):
    attack = make_attack(Failure(attack=name, attack_strength=strength, attack_params=params))
    return attack.corrupt_updates(
        RoundView(own, known, known is own, n, 3, np.random.default_rng(1))
    )


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-3)


def test_scaling_attacks():
    assert_close(crafted("sign-flip"), -10 * OWN)
    assert_close(crafted("backdoor"), 10 / 3 * OWN)
    assert_close(crafted("ipm"), -2 * MEAN)
    assert_close(crafted("ipm", 0.1), -0.1 * MEAN)


def test_random_updates_are_independent_with_deviation_two():
    sent = crafted("random-update")
    assert sent.std() == pytest.approx(2, rel=0.06)
    assert abs(np.corrcoef(sent)[0, 1]) < 0.2


def test_attacks_on_a_norm_gate_take_their_size_from_honest_norms():
    honest = np.linalg.norm(HONEST, axis=1)
    assert_close(np.linalg.norm(crafted("stealth-backdoor"), axis=1), 1.2 * honest.min())
    assert_close(np.linalg.norm(crafted("small-update"), axis=1), 0.65 * np.median(honest))


def test_alie():
    assert_close(crafted("alie"), MEAN + 0.180 * SPREAD)
    assert_close(crafted("alie", 0.7), MEAN + 0.7 * SPREAD)
    assert_close(crafted("alie", own=HONEST[:6]), MEAN + 1.5 * SPREAD)  # z is undefined
    assert_close(crafted("alie", own=OWN[:1]), MEAN + 1.5 * SPREAD)  # z is negative


@pytest.mark.parametrize(
    ("direction", "expected"), [("spread", -SPREAD), ("mean", -MEAN), ("sign", -np.sign(MEAN))]
)
@pytest.mark.parametrize(("name", "reduce"), [("min-max", np.max), ("min-sum", np.sum)])
def test_min_max_and_min_sum_go_exactly_as_far_as_allowed(name, reduce, direction, expected):
    sent = crafted(name, direction=direction)
    allowed = reduce(cdist(HONEST, HONEST, "sqeuclidean"), axis=1).max()
    assert reduce(cdist([sent], HONEST, "sqeuclidean")) == pytest.approx(allowed, rel=1e-5)
    offset = sent - MEAN
    assert_close(offset / np.linalg.norm(offset), expected / np.linalg.norm(expected))


def test_fang_krum_stops_halving_once_krum_picks_it():
    def krum_picks(vector):
        updates = np.vstack([HONEST, *[vector] * 3]).astype("f4")
        return np.array_equal(fedserve.aggregate(updates, rule="krum", f=3), updates[-1])

    sent = crafted("fang-krum")
    assert np.array_equal(np.sign(sent), -np.sign(MEAN))
    assert krum_picks(sent)
    assert not krum_picks(2 * sent)


def test_fang_trim_lies_beyond_the_opposing_extreme():
    known = np.array([[2, -1, -2, 1], [4, 5, -4, -5]], "f4")
    sent = crafted("fang-trim", known=known, own=np.zeros((500, 4), "f4"))
    np.testing.assert_allclose(sent.min(axis=0), [1, -2, -2, 1], atol=0.03)
    np.testing.assert_allclose(sent.max(axis=0), [2, -1, -1, 2], atol=0.03)


def test_fang_trim_with_partial_knowledge_is_three_to_four_deviations_out():
    mean = OWN.mean(axis=0)
    deviations = (crafted("fang-trim", known=OWN) - mean) / OWN.std(axis=0, ddof=1) * -np.sign(mean)
    assert deviations.min() == pytest.approx(3, abs=0.02)
    assert deviations.max() == pytest.approx(4, abs=0.02)


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("known", [OWN[:1], np.zeros((1, 400), "f4"), np.ones((3, 400), "f4")])
def test_every_attack_copes_with_a_round_of_attackers_alone(name, known):
    assert np.isfinite(crafted(name, known=known, own=known, n=len(known))).all()
