"""The arithmetic of ε, and the noise."""

import numpy as np
import pytest
from dp_accounting import GaussianDpEvent
from dp_accounting.pld import PLDAccountant
from scipy import stats

from fedserve.config import RunConfig
from fedserve.privacy.accounting import Mechanism, cost_of, epsilon_of
from fedserve.privacy.ledger import Ledger
from fedserve.privacy.noise import add_noise, new_key


@pytest.mark.parametrize("delta", [1e-3, 1e-5, 1e-9])
@pytest.mark.parametrize(
    "rounds", [{1.0: 30}, {5.0: 30}, {1.0: 3}, {40.0: 1}, {0.8: 1}, {2.0: 7, 6.0: 100}], ids=str
)
def test_epsilon_agrees_with_dp_accounting(rounds, delta):
    theirs = PLDAccountant(value_discretization_interval=1e-3)
    for multiplier, count in rounds.items():
        theirs.compose(GaussianDpEvent(multiplier), count)
    ours = epsilon_of(sum(count / z**2 for z, count in rounds.items()), delta)
    assert ours == pytest.approx(theirs.get_epsilon(delta), rel=0.005)


@pytest.mark.parametrize("epsilon", [1e-3, 0.1, 8, 1e4])
@pytest.mark.parametrize("rounds", [1, 7, 1000])
def test_a_target_lasts_for_just_the_rounds_and_is_not_exceeded(epsilon, rounds):
    config = RunConfig.parse({"rounds": rounds, "privacy": {"clip": 1, "epsilon": epsilon}})
    ledger = Ledger(Mechanism.of(config), {})
    for _ in range(rounds):
        assert not ledger.exhausted
        ledger.enter(ledger.after_round(["a"]))
    assert ledger.exhausted == {"a"}
    assert epsilon * 0.9999 < ledger.worst_epsilon() <= epsilon


def test_extreme_costs_have_an_epsilon():
    assert epsilon_of(0, 1e-5) == epsilon_of(1e-12, 1e-5) == 0
    assert epsilon_of(1e12, 1e-15) == pytest.approx(5e11, rel=1e-3)
    assert epsilon_of(cost_of(2, 0.1), 0.1) == pytest.approx(2)


@pytest.mark.parametrize("deviation", [1e-15, 0.3, 1e12])
def test_the_noise_is_normal_independent_and_on_a_grid(deviation):
    signal = np.full(400_001, 2 * deviation, np.float32)
    add_noise(result := signal.copy(), deviation, new_key(0, 1))
    noise = (result.astype(np.float64) - signal) / deviation
    assert stats.kstest(noise, "norm").pvalue > 0.001
    assert noise.std() == pytest.approx(1, abs=0.005) and 4 < np.abs(noise).max() < 6
    for lag in (1, 1 << 14, 1 << 15):
        for values in (noise, noise**2):
            assert abs(np.corrcoef(values[lag:], values[:-lag])[0, 1]) < 0.008
    assert np.diff(np.unique(result)).min() > deviation / 2**13.01


def test_a_key_is_new_each_time_unless_it_is_seeded():
    assert len({new_key(None, 1), new_key(None, 1), new_key(0, 1), new_key(0, 2)}) == 4
    assert new_key(0, 1) == new_key(0, 1)
