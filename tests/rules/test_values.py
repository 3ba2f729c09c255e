"""Each rule against worked values, its definition and awkward numbers."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from fedserve.rules.aggregate import aggregate, explain
from fedserve.rules.bulyan import repeated_krum
from fedserve.rules.krum import krum_scores
from tests.kernels.inputs import make_rows
from tests.rules import definitions
from tests.rules.definitions import DEFINITIONS

WORKED = np.array([(1, 7), (7, 6), (1, 6), (5, 6), (5, 4), (2, 7), (40, -30)], np.float32)
ROBUST = [*DEFINITIONS.keys() - {"fedavg"}, "geometric-median"]


def gaussian(n, d=33, seed=0):
    return np.random.default_rng(seed).standard_normal((n, d), np.float32)


@pytest.mark.parametrize(
    ("rule", "params", "expected"),
    [
        ("fedavg", {}, (61 / 7, 6 / 7)),
        ("median", {}, (5, 6)),
        ("trimmed-mean", {}, (4, 5.8)),
        ("trimmed-mean", {"fraction": 2 / 7}, (4, 6)),
        ("krum", {}, (2, 7)),
        ("multi-krum", {"m": 3}, (8 / 3, 19 / 3)),
        ("multi-krum", {}, (3.5, 6)),
        ("bulyan", {}, (4 / 3, 6)),
    ],
)
def test_worked_values(rule, params, expected):
    assert_allclose(aggregate(WORKED, rule, f=1, **params), expected, rtol=1e-6)


def test_krum_reports_scores_and_its_choice():
    outcome = explain(WORKED, "krum", f=1)
    assert_allclose(outcome.scores, [44, 74, 39, 34, 50, 31, 10100])
    assert list(outcome.weights) == [0, 0, 0, 0, 0, 1, 0]


def test_bulyan_rescores_after_each_pick():
    distances = ((WORKED[:, None] - WORKED) ** 2).sum(axis=2)
    assert repeated_krum(distances, 1, 5) == [5, 3, 2, 1, 0]


@pytest.mark.parametrize("name", ["normal", "ties", "colluders", "mixed scales", "constant"])
def test_bulyan_picks_what_scoring_every_row_again_would(name):
    rows = make_rows(name, 43, 6).astype(float)
    distances, left = np.square(rows[:, None] - rows).sum(axis=2), list(range(43))
    picks = [left.pop(krum_scores(distances[np.ix_(left, left)], 7).argmin()) for _ in range(43)]
    assert repeated_krum(distances, 7, 43) == picks


@pytest.mark.parametrize("scale", [1, 1e3, 1e6, 1e30])
@pytest.mark.parametrize("n", [5, 10, 131])
def test_geometric_median_balances_the_pulls_however_far_a_row_is(n, scale):
    rows = gaussian(n, 300)
    rows[0] *= scale
    offsets = rows.astype(float) - aggregate(rows, "geometric-median")
    pulls = offsets / np.linalg.norm(offsets, axis=1, keepdims=True)
    assert np.linalg.norm(pulls.mean(axis=0)) < 1e-5


@pytest.mark.parametrize("rule", DEFINITIONS)
@given(f=st.integers(0, 3), spare=st.integers(0, 6), seed=st.integers(0, 999))
def test_rules_match_their_definitions(rule, f, spare, seed):
    rows = np.random.default_rng(seed).integers(-9, 10, (4 * f + 3 + spare, 19)).astype(float)
    assert_allclose(aggregate(rows, rule, f=f), DEFINITIONS[rule](rows, f), atol=1e-5)


@pytest.mark.parametrize("rule", ["fedavg", "median", "trimmed-mean", "clipped-mean"])
@given(f=st.integers(0, 3), spare=st.integers(0, 6), seed=st.integers(0, 999))
def test_mixing_comes_before_the_rule(rule, f, spare, seed):
    rows = gaussian(2 * f + 1 + spare, seed=seed).astype(float)
    outcome = explain(rows, rule, f=f, nnm=True)
    assert_allclose(outcome.update, DEFINITIONS[rule](definitions.mixed(rows, f), f), atol=1e-5)
    assert outcome.chosen == f"nnm+{rule}"
    if outcome.weights is not None:
        assert_allclose(outcome.weights @ rows, outcome.update, atol=1e-5)


@given(n=st.integers(3, 12), seed=st.integers(0, 999))
def test_geometric_median_minimises_the_total_distance(n, seed):
    rows = gaussian(n, 5, seed).astype(np.float64)
    best = definitions.total_distance(definitions.geometric_median(rows), rows)
    assert definitions.total_distance(aggregate(rows, "geometric-median"), rows) < best * 1.0005


@pytest.mark.parametrize("rule", sorted(ROBUST))
@pytest.mark.parametrize("huge", [1e30, 3e38])
@pytest.mark.parametrize("nnm", [False, True])
def test_huge_finite_rows_never_win(rule, huge, nnm):
    rows = gaussian(11)
    rows[0], rows[4] = huge, -huge * np.sign(rows[4])
    assert np.abs(aggregate(rows, rule, f=2, nnm=nnm)).max() < 5


def test_geometric_median_survives_almost_half_being_huge():
    rows = gaussian(21)
    rows[:10] = 1e30
    assert np.abs(aggregate(rows, "geometric-median")).max() < 10


def test_a_huge_row_disturbs_no_other_score():
    rows = np.vstack([WORKED[:6], [1e30, -1e30]])
    assert_allclose(explain(rows, "krum", f=1).scores[:6], [44, 74, 39, 34, 50, 31], rtol=1e-4)


def test_krum_tells_nearly_identical_rows_apart():
    rows = np.repeat([[1000.1], [1000], [1000.001], [1000.002], [1000.003]], 500, axis=1)
    assert explain(rows, "krum", f=1).weights[0] == 0


def test_cancelling_values_give_one_mean_in_any_order():
    orders = itertools.permutations([[1e8], [1.0], [-1e8]])
    assert_allclose([aggregate(list(rows), "fedavg")[0] for rows in orders], 1 / 3, rtol=1e-6)


@pytest.mark.parametrize("rule", sorted([*ROBUST, "fedavg"]))
@pytest.mark.parametrize("value", [0.0, 2.5])
def test_identical_rows_come_back(rule, value):
    assert_allclose(aggregate(np.full((7, 5), value), rule), value, rtol=1e-6)


def test_only_the_means_heed_example_counts():
    counts = [1, 1, 1, 1, 1, 1, 94]
    assert_allclose(aggregate(WORKED, "fedavg", num_examples=counts), np.average(WORKED, 0, counts))
    assert aggregate(WORKED, "clipped-mean", num_examples=counts)[1] < 0
    for rule in set(ROBUST) - {"clipped-mean"}:
        assert_array_equal(aggregate(WORKED, rule, num_examples=counts), aggregate(WORKED, rule))


def test_lenient_forms():
    rows = np.array([[4.0], [1], [9], [2]])
    assert aggregate(rows, "trimmed-mean", f=2, strict=False) == 4  # the upper middle value
    assert aggregate(rows, "trimmed-mean", f=9, strict=False) == 4
    assert aggregate(rows, "krum", f=5, strict=False) == 1  # the closest pair ties


@pytest.mark.parametrize("rule", sorted([*ROBUST, "foolsgold"]))
@pytest.mark.parametrize("nnm", [False, True])
def test_a_lenient_rule_takes_a_single_update(rule, nnm):
    assert_allclose(aggregate([[3.0, 4.0]], rule, f=5, strict=False, nnm=nnm), [3, 4], rtol=1e-6)


def test_centered_clipping_starts_from_its_last_result():
    rows, memory = np.array([[3.0, 4.0]]), {}
    steps = [aggregate(rows, "centered-clipping", tau=2, memory=memory) for _ in range(3)]
    assert_allclose(steps, [(1.2, 1.6), (2.4, 3.2), (3, 4)], rtol=1e-6)
    assert_allclose(aggregate(rows, "centered-clipping", tau=2, iterations=2), steps[1])


class TestFoolsGold:
    HISTORIES = np.array([(1, 0, 0), (1, 0, 0), (0, 1, 0), (0, 1, 1), (1, 0, 3)], np.float32)

    def test_worked_weights(self):
        outcome = explain(self.HISTORIES, "foolsgold")
        assert_allclose(outcome.weights, np.array([0, 0, 1, 1, 1]) / 3)
        assert_allclose(outcome.update, (1 / 3, 2 / 3, 4 / 3), rtol=1e-6)
        assert_allclose(explain(self.HISTORIES, "foolsgold", divide_by_n=True).weights[2:], 0.2)

    def test_histories_follow_ids_and_not_rows(self):
        memory = {}
        aggregate(100 * self.HISTORIES, "foolsgold", client_ids="abcde", memory=memory)
        outcome = explain(gaussian(5, 3), "foolsgold", client_ids="edcba", memory=memory)
        assert list(outcome.weights > 0) == [True, True, True, False, False]

    def test_identical_or_zero_histories_leave_the_model_alone(self):
        assert not aggregate(np.tile(gaussian(1, 5000), (4, 1)), "foolsgold").any()
        assert not aggregate(np.zeros((4, 9)), "foolsgold").any()

    def test_a_history_cannot_be_made_to_overflow(self):
        rows, memory = gaussian(5), {}
        rows[:2] = 3e38
        for _ in range(3):
            assert np.abs(aggregate(rows, "foolsgold", memory=memory)).max() < 5
