from collections import Counter

import pytest

from fedserve.errors import ConfigError
from fedserve_lab.study.grid import SHIPPED, find_study
from fedserve_lab.study.plan import plan
from tests.study.helpers import write_study


@pytest.fixture
def runs(tmp_path):
    return lambda text, **overrides: plan(write_study(tmp_path, text), overrides).runs


def test_axes_multiply_and_runs_that_do_the_same_are_merged(runs):
    found = runs("""
        rule = ["fedavg", "krum"]
        failure = ["none", "sign-flip", "dropout"]
        fraction = [0, 0.1, 0.4]
        strength = [1, 10]
        seed = [0, 1]
    """)
    assert Counter(run.failure for run in found) == {
        "none": 4,
        **{f"sign-flip {p}%, strength {s}": 4 for p in (10, 40) for s in (1, 10)},
        "dropout 10%": 4,
        "dropout 40%": 4,
    }
    last = found[-1].settings
    assert (last.rule, last.attack, last.dropout, last.seed) == ("krum", "none", 0.4, 1)


def test_a_baseline_shares_data_and_seed_but_no_rule_or_failure(runs):
    text = """
        partition = "dirichlet 0.5"
        rule = "median"
        prox_mu = 0.1
        failure = "backdoor"
        stragglers = 0.2
        rounds = 7
        seed = 3
    """
    baseline, run = runs(text)
    assert run.failure == "backdoor 30% + stragglers 20%"
    assert run.ideal_id == baseline.id
    assert (baseline.is_added_baseline, run.is_added_baseline) == (True, False)
    assert baseline.settings.model_dump(exclude_defaults=True) == {
        "rule": "fedavg",
        "dirichlet": 0.5,
        "rounds": 7,
        "seed": 3,
    }
    assert len(runs(text + "baselines = false")) == 1


def test_tables_bundle_settings_and_labels_tell_runs_apart(runs):
    found = runs("""
        baselines = false
        task = ["femnist", { task = "cifar10", partition = "non-iid 0.4" }]
        rule = ["krum", { rule = "krum", rule_params = { nnm = true } }]
        learning_rate = [0.1, 1]
    """)
    assert {run.rule for run in found} == {"krum", "krum, rule_params {nnm = true}"}
    assert found[-1].setup == "cifar10, non-iid 0.4, learning_rate 1"
    assert len({str(run) for run in found}) == len(found) == 8


def test_an_id_depends_on_what_a_run_does_not_on_how_it_is_written(runs):
    def ids(text):
        return {run.id for run in runs(text)}

    plain = ids('rule = "krum"\nfailure = "sign-flip"')
    assert plain < ids('failure = ["sign-flip"]\nstrength = [10, 3]\n[[grid]]\nrule = "krum"')
    assert not plain & ids('rule = "krum"\nfailure = "sign-flip"\nrounds = 5')


def test_overrides_win_everywhere(runs):
    text = 'seed = [0, 1]\n[[grid]]\nrounds = 9\n[[grid]]\nrule = { rule = "krum", rounds = 8 }'
    assert {(r.settings.seed, r.settings.rounds) for r in runs(text, seed=5, rounds=2)} == {(5, 2)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seeds = [1]", "unknown key 'seeds' .did you mean 'seed'"),
        ('titel = "x"', "did you mean 'title'"),
        ('rule = "krumm"', "did you mean 'krum'"),
        ('task = "cifar"', "did you mean 'cifar10'"),
        ('failure = "drop-out"', "did you mean 'dropout'"),
        ("failure = 3", "unknown failure 3"),
        ('attack = "noise"', "through the key 'failure'"),
        ("evaluate_every = 5", "unknown key"),
        ('[[grid]]\n[[grid]]\nfailure = "noise"\nfraction = 30', "grid 2: fraction: .* 1, not 30"),
        ('failure = "label-flip"\nstrength = 10', "label-flip: strength"),
        ('failure = "dropout"\ndropout = 0.4', "from `fraction` alone"),
        ('partition = "non-iid"', "partition must be"),
        ('partition = "natural"', "has no natural clients"),
        ("rule = []", "rule is an empty list"),
        ("rule = [{ f = 2 }]", "needs a name"),
        ('rule = "no.such:Rule"', "cannot load rule"),
        ("version = 2\nseed = 0", "version"),
        ("", "describes no runs"),
        (f"seed = {list(range(400))}\nrounds = {list(range(1, 400))}", "limit of 100,000 runs"),
    ],
    ids=lambda value: value[:24],
)
def test_mistakes_are_found_before_any_run(runs, text, message):
    with pytest.raises(ConfigError, match=f"study.toml.*{message}"):
        runs(text)


def test_study_a_has_its_496_configurations():
    runs = plan(find_study("study-a")).runs
    configurations = Counter((run.setup, run.failure, run.rule) for run in runs)
    assert Counter(configurations.values()) == {10: 496}
    assert sum(rule == "ensemble" for *_, rule in configurations) == 12
    assert sum(s == "image-sites" and rule != "ensemble" for s, _, rule in configurations) == 100
    comparison = plan(find_study("study-a-ensemble")).runs
    assert {run.id for run in comparison} < {run.id for run in runs}


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.toml")), ids=lambda path: path.stem)
def test_shipped_grids_are_valid(path):
    runs = plan(find_study(path.stem), {"seed": 0}).runs
    assert len({str(run) for run in runs}) == len(runs) > 0
