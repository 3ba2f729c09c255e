"""Schedules, `fedserve run set` and edited configs."""

import copy
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

import fedserve
from fedserve.errors import FedserveError, TaskError
from fedserve.seeding import seeded
from fedserve.tasks.training import train_sgd
from tests.backdoors import garments
from tests.ops.harness import cli, consortium, submit
from tests.server.harness import federation, small_model
from tests.store.runs import play, state_of, stateful


@contextmanager
def served(folder, **run):
    task = fedserve.Task(small_model(), config={"rate": 0.1, "adam": {"b1": 0.9, "b2": 0.99}})
    with federation(
        5, task=task, settings={"state_dir": folder}, **{"clients_per_round": 4, **run}
    ) as sites:
        sites.set = lambda *settings: cli("run", "set", *settings, "-c", folder)
        yield sites


def changes(record):
    return {each.key: (each.before, each.after, each.by) for each in record.changes}


def test_settings_change_from_the_next_round_and_the_record_says_by_whom(tmp_path):
    with served(tmp_path) as sites:
        sites.server.open_round()
        said = sites.set(
            "config.rate=.01", "config.adam.b1=0.5", "clients_per_round=5", "rule=median"
        )
        assert "config.rate = 0.01 (was 0.1)" in said
        assert "from the next round: rule" in cli("status", tmp_path)
        assert changes(sites.server.close_round()) == {}
        first, second = play(sites, 1), play(sites, 2)
    assert (first.rule, len(first.clients)) == ("median", 5)
    assert first.config == {"rate": 0.01, "adam": {"b1": 0.5, "b2": 0.99}}
    assert changes(first) == {
        "clients_per_round": (4, 5, "operator"),
        "config.adam.b1": (0.9, 0.5, "operator"),
        "config.rate": (0.1, 0.01, "operator"),
        "rule": ("screened-mean", "median", "operator"),
    }
    assert changes(second) == {}


def test_what_was_set_outlives_a_restart_until_the_config_is_edited_there(tmp_path):
    with served(tmp_path) as sites:
        sites.set("config.rate=0.01", "deadline_seconds=9")
        play(sites, 1)
    with served(tmp_path, weighting="equal") as sites:
        record = play(sites, 2)
        assert record.config["rate"] == 0.01
        assert changes(record) == {"weighting": ("examples", "equal", "the config")}
    with served(tmp_path, weighting="equal", config={"rate": 0.5}) as sites:
        assert changes(play(sites, 3)) == {"config.rate": (0.01, 0.5, "the config")}


@pytest.mark.parametrize("by", ["run set", "an edit"])
def test_a_restart_in_the_open_round_ends_it_as_it_began(tmp_path, by):
    edits = {"rule": "median", "clients_per_round": 2, "config": {"rate": 1}}
    with served(tmp_path) as sites:
        selected = sites.server.open_round().selected
        if by == "run set":
            sites.set("rule=median", "clients_per_round=2", "config.rate=1")
    with served(tmp_path, **(edits if by == "an edit" else {})) as sites:
        for name in selected:
            round_ = sites.clients[int(name[-1])].receive(small_model())
            assert round_.config["rate"] == 0.1 and submit(round_)
        records = sites.server.close_round(), play(sites, 1)
    assert [(x.rule, x.updates_used, x.config["rate"]) for x in records] == [
        *(("screened-mean", 4, 0.1), ("median", 2, 1))
    ]
    assert not records[0].changes and changes(records[1])["rule"][1] == "median"


def test_a_new_rule_takes_only_f_from_the_old_ones_parameters(tmp_path):
    with served(tmp_path, rule="multi-krum", rule_params={"f": 0, "m": 2}) as sites:
        sites.set("rule=trimmed-mean")
        assert changes(play(sites, 1)).keys() == {"rule", "rule_params.m"}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("clients_per_rund=5", "did you mean 'clients_per_round'"),
        ("clients_per_round=0", "greater than or equal to 1"),
        ("min_clients=9", "exceeds clients_per_round"),
        ("config.rate=0,01", "needs a number, not '0,01'"),
        ("config.rate=1e999", "finite numbers"),
        ("config.rate.x=1", "rate is no table"),
        ("rule=krum", "needs at least 5 updates"),
        ("rule=guard", "needs validation data"),
        ("rule=os:system", "is not installed on the server"),
        ("rule_params.mystery=1", "mystery"),
        ("tracking.tensorboard=/nowhere", "allowed_paths"),
        ("tracking.mlflow=http://127.0.0.1:1", "allowed_paths"),
        ("frozen=['bias']", "cannot change once a run exists"),
        ("seed=1", "cannot change once a run exists"),
        ("rate", "KEY=VALUE"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(tmp_path, setting, message):
    with served(tmp_path) as sites:
        with pytest.raises(FedserveError, match=message):
            sites.set("deadline_seconds=9", setting)
        assert changes(play(sites, 1)) == {}


def test_a_finished_run_goes_on_when_rounds_is_raised(tmp_path):
    with served(tmp_path, rounds=1) as sites:
        play(sites, 1)
        sites.set("default", "rounds=2")
        assert changes(play(sites, 2)) == {"rounds": (1, 2, "operator")}


def test_another_optimiser_starts_afresh(tmp_path):
    with stateful(tmp_path, rule="fedavg") as sites:
        play(sites, 1, 2)
        before = sites.server.weights()["bias"]
        cli("run", "set", "optimizer=fedavgm", "-c", tmp_path)
        sites.play([1, 1, 1])
        np.testing.assert_allclose(sites.server.weights()["bias"], before + 1, rtol=1e-6)


def test_a_steered_run_that_is_restarted_ends_in_the_same_bits(tmp_path):
    for folder, stretches in (
        (tmp_path / "a", [[1, 2, 3, 4]]),
        (tmp_path / "b", [[1], [2], [3, 4]]),
    ):
        for seeds in stretches:
            with stateful(folder) as sites:
                for seed in seeds:
                    play(sites, seed)
                    if seed == 2:
                        cli(
                            "run",
                            "set",
                            "rule=centered-clipping",
                            "optimizer.beta1=0.5",
                            "-c",
                            folder,
                        )
    assert state_of(tmp_path / "a") == state_of(tmp_path / "b")


def test_an_enrolled_operator_is_named(tmp_path):
    with consortium(tmp_path) as group:
        group.enrol("ada", role="operator", runs=None)
        cli("run", "set", "rounds=7", "--credentials", tmp_path / "ada.json")
        group.server.open_round()
        assert changes(group.server.close_round()) == {"rounds": (None, 7, "ada")}


def test_a_schedule_reaches_the_sites_and_the_record():
    def schedule(number, config):
        config["rate"] /= np.float32(number)
        return config

    task = fedserve.Task(small_model(), config={"rate": 1}, schedule=schedule)
    with federation(1, task=task) as sites:
        for number in (1, 2, 3):
            (round_,) = sites.open()
            submit(round_)
            assert (
                round_.config
                == sites.server.close_round().config
                == pytest.approx({"rate": 1 / number})
            )


@pytest.mark.parametrize(
    "schedule", [lambda number, config: None, lambda number, config: {"x": 1 / 0}]
)
def test_a_broken_schedule_is_refused_at_the_start(schedule):
    task = fedserve.Task(small_model(), schedule=schedule)
    with pytest.raises(TaskError, match="`schedule` fails for round 1"), federation(1, task=task):
        pass


@pytest.mark.parametrize("rule", ["guard", "screened-mean"])
def test_leaps_in_the_rate_accuse_nobody(rule):
    """Under guard the server's own training sees each."""
    rates, seen = [0.003] * 5 + [0.1] * 5 + [0.001] * 4, set()

    def train(model, inputs, targets, config):
        seen.add(config["learning_rate"])
        train_sgd(model, inputs, targets, config)

    def schedule(number, config):
        return {**config, "learning_rate": rates[number - 1]}

    task = replace(garments.make_task(), train=train, schedule=schedule)
    with federation(5, lambda: copy.deepcopy(task.model), task, rule=rule) as sites:
        for number in range(1, len(rates) + 1):
            is_last = number == len(rates)
            for site, round_ in enumerate(sites.open()):
                with seeded(number):
                    train_sgd(sites.models[site], *garments.shard(site, False), round_.config)
                round_.submit(
                    garments.SHARD, round_.update() * (-30 if is_last and site == 4 else 1)
                )
            *honest, last = sites.server.close_round().clients
            assert all(row.weight > 0.1 for row in honest), number
            assert (last.weight < 0.05) == is_last
    assert rule != "guard" or seen >= set(rates)
