from collections import Counter

import numpy as np
import pytest

from fedserve.errors import ConfigError
from fedserve_lab.scenario import Scenario, check, load_simulation_task
from fedserve_lab.settings import Settings


def scenario(**given):
    settings = Settings.parse({"task": "tests.lab.plugins:make_task", **given})
    check(settings)
    return Scenario(settings, load_simulation_task(settings))


def turns(played, rounds=50):
    return [played.turn(number + 1, client) for number in range(rounds) for client in played.sizes]


@pytest.mark.parametrize(("fraction", "f"), [(0, 0), (0.1, 1), (0.3, 3), (0.5, 5), (0.29, 2)])
def test_f_is_the_expected_number_of_attackers(fraction, f):
    played = scenario(clients=100, attack="sign-flip", attack_fraction=fraction)
    assert len(played.affected) == round(100 * fraction)
    assert played.settings.f == f


def test_a_given_f_stands_and_a_clean_run_has_none():
    assert scenario().settings.f == 0
    assert scenario(attack="ipm", f=0).settings.f == 0
    assert scenario(attack="ipm", rule_params={"f": 1}).settings.f == 1


def test_the_mini_task_has_its_own_sizes():
    played = scenario(task="fashion-mnist-mini", non_iid=0.4)
    settings = played.settings
    assert (settings.clients, settings.clients_per_round, settings.local_epochs) == (20, 10, 5)
    assert sum(played.sizes.values()) == 5500


def test_the_rule_changes_neither_shards_nor_attackers():
    first, second = (scenario(rule=rule, attack="alie", dirichlet=5) for rule in ("krum", "oracle"))
    assert (first.sizes, first.affected) == (second.sizes, second.affected)
    assert scenario(attack="alie", seed=1).affected != first.affected


def test_natural_clients_keep_their_names_unless_dealt_afresh():
    assert scenario(task_params={"sites": True}).sizes == {"north": 100, "south": 300}
    assert len(scenario(task_params={"sites": True}, non_iid=0).sizes) == 20


def test_dropouts_go_silent_or_cut_their_upload():
    actions = Counter(turn.action for turn in turns(scenario(dropout=0.4)))
    assert actions == pytest.approx({"work": 600, "go-silent": 200, "cut-upload": 200}, abs=45)


def test_the_same_clients_straggle_all_run_long():
    all_turns = turns(scenario(stragglers=0.3, min_delay=2, max_delay=4))
    assert {turn.delay for turn in all_turns} == {0, 2, 3, 4}
    assert sorted(Counter(turn.client_id for turn in all_turns if turn.delay).values()) == [50] * 6


def test_partial_work_is_one_to_all_but_one_of_the_epochs():
    played = scenario(rule="fedprox", partial_work=0.5, local_epochs=4)
    assert {turn.epochs for turn in turns(played)} == {None, 1, 2, 3}
    assert played.training["prox_mu"] == 0.01


def test_late_attackers_have_clean_data_until_they_start():
    played = scenario(attack="label-flip", attack_fraction=1, attack_start=21)
    before, after = (played.shard(played.turn(number, "c00")) for number in (20, 21))
    assert np.array_equal(before.inputs, after.inputs)
    assert (before.targets != after.targets).all()


def test_failures_combine_on_one_client():
    played = scenario(
        attack="delete", attack_fraction=1, also=[{"attack": "sign-flip", "attack_fraction": 1}]
    )
    turn = played.turn(1, "c00")
    assert turn.tampers
    assert played.shard(turn).size == 4


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"rule": "oracel"}, "did you mean 'oracle'"),
        ({"clients": 401}, "too few for 401 clients"),
        ({"clients": 400}, "would hold no data"),
        ({"clients_per_round": 21}, "exceeds the 20 clients"),
        ({"task_params": {"sites": True}, "clients": 3}, "2 natural clients"),
        ({"non_iid": 0.4, "dirichlet": 1}, "give only one"),
        ({"partial_work": 0.5, "local_epochs": 1}, "local_epochs of 2"),
        ({"attack": "backdoor"}, "needs uint8 images"),
        ({"dropout": 40}, "dropout: .*less than or equal to 1"),
        ({"min_delay": 6}, "above max_delay"),
        ({"task": "tests.tasks.test_registry:plain"}, "return a fedserve.SimulationTask"),
    ],
)
def test_impossible_settings_get_a_clear_error(given, message):
    with pytest.raises(ConfigError, match=message):
        scenario(**given)
