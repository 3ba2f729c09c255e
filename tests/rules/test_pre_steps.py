"""ARC and bucketing, alone, combined and inside a server."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bench.machine import installed_version
from bench.peers import byzfl_modules
from fedserve.rules.aggregate import aggregate, explain
from tests.rules import definitions
from tests.rules.definitions import DEFINITIONS
from tests.rules.federation import Federation
from tests.server.harness import federation

ALL_STEPS = {"arc": True, "bucketing": 2, "nnm": True}


def uneven(n, d=21):
    rng = np.random.default_rng(n)
    return np.float32(rng.standard_normal((n, d)) * rng.uniform(0.2, 3, (n, 1)))


def bucketed(rows, size, round_number=1):
    """Krum's scores show the groups, since a group's rows share one."""
    scores = explain(rows, "krum", f=0, bucketing=size, round_number=round_number).scores
    return [np.flatnonzero(scores == score).tolist() for score in np.unique(scores)]


@pytest.mark.parametrize("rule", ["fedavg", "median", "multi-krum"])
@pytest.mark.parametrize(("n", "f"), [(3, 0), (5, 1), (10, 2), (13, 5)])
def test_arc_clips_before_the_rule(rule, n, f):
    rows = uneven(n)
    outcome = explain(rows, rule, f=f, arc=True)
    expected = DEFINITIONS[rule](definitions.adaptively_clipped(rows.astype(float), f), f)
    assert_allclose(outcome.update, expected, atol=1e-5)
    if outcome.weights is not None:
        assert_allclose(outcome.weights @ rows, outcome.update, atol=1e-5)


@pytest.mark.parametrize("rule", ["median", "trimmed-mean", "multi-krum", "cge"])
@pytest.mark.parametrize(("size", "sizes"), [(2, [2] * 7), (3, [2, 3, 3, 3, 3])])
def test_bucketing_hands_the_rule_the_means_of_groups(rule, size, sizes):
    rows = uneven(14)
    groups = bucketed(rows, size)
    assert sorted(map(len, groups)) == sizes
    outcome = explain(rows, rule, f=1, bucketing=size)
    means = np.array([rows[group].mean(axis=0, dtype=float) for group in groups])
    assert_allclose(outcome.update, DEFINITIONS[rule](means, 1), atol=1e-5)
    if outcome.weights is not None:
        assert_allclose(outcome.weights @ rows, outcome.update, atol=1e-5)


@pytest.mark.heavy
@pytest.mark.parametrize(("n", "f"), [(7, 1), (11, 3), (21, 10)])
def test_byzfl_agrees(n, f):
    if not installed_version("byzfl"):
        pytest.skip("ByzFL is not installed")
    rules, steps = byzfl_modules()
    rows = uneven(n)
    expected = steps.ARC(f)(rows.copy()).mean(axis=0)
    assert_allclose(aggregate(rows, "fedavg", f=f, arc=True), expected, atol=1e-5)
    assert_allclose(aggregate(rows, "mean-around-median", f=f), rules.Meamed(f)(rows), atol=1e-5)


@pytest.mark.parametrize("rule", ["guard", "screen-each"])
def test_rules_that_remember_sites_refuse_groups_of_them(rule):
    with pytest.raises(ValueError, match="a record of each client"):
        Federation(rule, {"bucketing": 2})


def test_groups_change_with_the_round_and_nothing_else():
    first, scaled, later = (bucketed(uneven(14) * k, 2, r) for k, r in [(1, 1), (-2, 1), (1, 2)])
    assert sorted(first) == sorted(scaled) != sorted(later)


def test_a_group_that_is_left_out_names_all_of_its_rows():
    rows = np.random.default_rng(0).standard_normal((14, 200), np.float32)
    (group,) = (group for group in bucketed(rows, 2) if 5 in group)
    rows[5] *= 100
    assert sorted(explain(rows, "screened-mean", bucketing=2).excluded) == group


def test_the_steps_run_in_their_stated_order():
    rows = uneven(14)
    clipped = definitions.adaptively_clipped(rows.astype(float), 2)
    means = np.array([clipped[group].mean(axis=0) for group in bucketed(rows, 2)])
    outcome = explain(rows, f=2, **ALL_STEPS)
    assert outcome.chosen == "arc+bucketing+nnm+median"
    assert_allclose(outcome.update, np.median(definitions.mixed(means, 2), axis=0), atol=1e-5)


@pytest.mark.parametrize("steps", [{"arc": True}, {"bucketing": 2}, ALL_STEPS])
def test_awkward_rows(steps):
    rows = uneven(11)
    rows[0], rows[4] = 3e38, -1e30
    assert np.abs(aggregate(rows, f=2, **steps)).max() < 5
    assert not aggregate(np.zeros((5, 3)), **steps).any()
    assert aggregate([[3, 4]], f=5, strict=False, **steps).tolist() == [3, 4]
    rows[7, 3] = np.nan
    with pytest.raises(ValueError, match="row 7 "):
        aggregate(rows, f=2, **steps)


def test_a_resumed_run_draws_the_same_groups(tmp_path):
    def play(folder, rounds):
        settings = {"state_dir": tmp_path / folder}
        with federation(5, settings=settings, rule="median", rule_params={"bucketing": 2}) as f:
            for _ in range(rounds):
                for site, round_ in enumerate(f.open()):
                    round_.submit(1, np.full_like(round_.update(), 3.0**site))
                assert f.server.close_round().chosen == "bucketing+median"
            return f.server.weights()["weight"]

    first = play("resumed", 1)
    assert_array_equal(play("resumed", 2), whole := play("whole", 3))
    assert (whole != 3 * first).all()
