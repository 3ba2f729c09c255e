"""By default, no round is small enough for one attacker to take it over."""

import numpy as np
import pytest

import fedserve
from fedserve.config import RunConfig
from fedserve.engine.state import Contribution
from fedserve.engine.weigh import weigh
from tests.server.harness import federation, small_model


def play_with_one_away(sites, values):
    *present, away = sites.open()
    for round_, value in zip(present, values, strict=True):
        round_.submit(1, np.full(36, value))
    away.decline()
    return sites.server.close_round()


@pytest.mark.parametrize("rule", [None, "trimmed-mean", "geometric-median", "clipped-mean"])
def test_two_of_three_sites_do_not_commit(rule, caplog):
    with federation(3, rule=rule) as sites:
        assert sites.play([1, 1e6, 1]).status == "committed"
        before = sites.server.weights()["bias"]
        record = play_with_one_away(sites, [1, 1e6])
        assert (before < 2).all() and (sites.server.weights()["bias"] == before).all()
    assert record.reason == "2 usable updates, but min_clients is 3"
    assert "take the model over" not in caplog.text


def test_the_user_may_ask_for_smaller_rounds_and_is_told_the_price(caplog):
    with federation(3, min_clients=2) as sites:
        assert play_with_one_away(sites, [1, 3]).status == "committed"
    assert "one attacker can take the model over" in caplog.text


@pytest.mark.parametrize("count", [1, 2])
def test_a_run_of_one_or_two_sites_says_so_at_start(count, caplog):
    with federation(count) as sites:
        assert f"to resist one, but clients_per_round is {count}" in caplog.text
        assert sites.play([1] * count).status == "committed"


def test_one_absent_site_does_not_halt_the_ensemble_though_krum_must_sit_out():
    task = fedserve.Task(small_model(), evaluate=lambda model: -abs(model["bias"][0] - 9))
    with federation(5, task=task) as sites:
        assert "krum" in sites.play([1, 2, 3, 4, 5]).candidates
        record = play_with_one_away(sites, [1, 1, 1, 1e6])
    assert (record.status, record.chosen) == ("committed", "median")
    assert list(record.candidates) == ["fedavg", "median", "trimmed-mean"]


def test_the_ensembles_quorum_keeps_a_member_that_resists():
    task = fedserve.Task(small_model(), evaluate=lambda model: 0.0)
    with federation(5, task=task, rule_params={"members": ["fedavg", "krum"]}) as sites:
        assert "min_clients is 5" in play_with_one_away(sites, [1] * 4).reason


def test_the_default_f_trims_one_of_four():
    with federation(4, rule="trimmed-mean") as sites:
        sites.play([1, 1, 1, 1000])
        assert (sites.server.weights()["bias"] == 1).all()


@pytest.mark.parametrize(
    ("claimed", "enrolled", "counted"),
    [
        ([10, 20, 30], [None] * 3, [10, 20, 30]),
        ([10, 20, 10**9], [None] * 3, [10, 20, 200]),
        ([10, 10**9], [None] * 2, [10, 100]),
        ([10, 10, 10**9], [None, None, 5000], [10, 10, 5000]),
        ([10, 10, 40], [5, None, 5000], [5, 10, 40]),
    ],
)
def test_a_claimed_count_is_capped(claimed, enrolled, counted):
    sent = [
        Contribution("site", np.ones(1, np.float32), np.empty(0, np.int64), *sizes)
        for sizes in zip(claimed, enrolled, strict=True)
    ]
    assert [each.examples for each in weigh(RunConfig(), sent)] == counted
