import pytest

from fedserve_lab.study.metrics import composite, degradation, final_value, score


def test_final_accuracy_is_the_median_of_the_last_tenth():
    assert final_value([0.99] * 27 + [0.2, 0.9, 0.4]) == 0.4
    assert final_value([0.1, 0.9, 0.3]) == 0.3


def test_a_curve_worked_by_hand():
    scores = score([0.1, 0.3, 0.5, 0.7, 0.5, 0.8, 0.8, 0.8, 0.8, 0.7], classes=10)
    assert scores.final_accuracy == 0.7
    assert scores.auc == pytest.approx(0.6)
    assert scores.variance == pytest.approx(540)
    assert scores.spikes == 1  # the last drop, of exactly ten points, is none
    assert scores.stable_share == pytest.approx(7 / 9)
    assert scores.convergence_round == 8
    assert not scores.attack_success


def test_variance_looks_at_the_last_hundred_rounds():
    assert score([0.0] * 50 + [0.5, 0.7] * 50, classes=10).variance == pytest.approx(100)


@pytest.mark.parametrize(
    ("final", "classes", "success"), [(0.11, 10, True), (0.1101, 10, False), (0.51, 2, True)]
)
def test_an_attack_succeeds_up_to_a_point_above_chance(final, classes, success):
    scores = score([final] * 6, classes)
    assert scores.attack_success is success
    assert scores.convergence_round == (None if success else 5)
    assert scores.stable_share == (0 if success else 1)


def test_scores_against_the_ideal_run():
    ideal, run = score([0.8] * 10, 10), score([0.2] * 5 + [0.4] * 5, 10)
    assert degradation(run, ideal) == pytest.approx(0.5)
    assert composite(run, ideal) == pytest.approx(100 * (0.25 + 0.25 * 0.375 + 0.25))
    assert composite(ideal, run) == 100  # beating the ideal earns nothing more
    assert composite(score([0.8] * 9 + [0.1], 10), ideal) == 0
    assert degradation(run, score([0.0], 10)) is None
