"""The ensemble, its members and the contests between their candidates."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from fedserve import ConfigError, aggregate
from fedserve.rules.ensemble import DEFAULT_MEMBERS
from fedserve.rules.registry import BUILT_IN, default_rule, make_rule
from fedserve.validation.contest import exact_contest, race
from tests.rules.federation import Federation, make_task, validator_for


@pytest.mark.parametrize("factor", [1, -10, 1e30])
def test_the_winner_is_that_of_four_full_passes(factor):
    federation = Federation("ensemble")
    for _ in range(6):
        rows, model = federation.updates(), federation.state.floats
        rows[:2] *= factor
        candidates = {name: aggregate(rows, name, f=2) for name in DEFAULT_MEMBERS}
        scores = {name: federation.validator.score(model + g) for name, g in candidates.items()}
        outcome = federation.play(rows)
        assert outcome.chosen == max(scores, key=scores.get)
        assert outcome.validation_score == scores[outcome.chosen]
        assert_array_equal(outcome.update, candidates[outcome.chosen])
        assert all(score in (None, scores[name]) for name, score in outcome.candidates.items())
    assert federation.accuracy() > 0.6


def test_equal_candidates_are_scored_once_and_the_earliest_wins():
    calls = []
    task = make_task(evaluate=lambda model: calls.append(model) or 0.5)
    outcome = Federation("ensemble", {"f": 1}, task=task, sizes=[50] * 5).play()
    assert (outcome.chosen, len(calls)) == ("fedavg", 4)
    outcome = Federation("ensemble", {"f": 0}, task=task, sizes=[50] * 2).play()
    assert len(calls) <= 6  # of two rows, the median and the trimmed mean are one vector
    assert outcome.candidates == {"fedavg": 0.5, "median": 0.5, "trimmed-mean": 0.5}


def test_a_round_in_which_no_candidate_works_is_abandoned():
    federation = Federation("ensemble")
    outcome = federation.play(np.full_like(federation.updates(), 1e30))
    assert outcome.update is None and "finite" in outcome.alert


def test_a_member_that_the_run_is_too_small_for_is_left_out(caplog):
    rule = make_rule(
        "ensemble", {"f": 2}, clients_per_round=6, validator=validator_for(make_task())
    )
    assert list(rule.members) == ["fedavg", "median", "trimmed-mean"]
    assert rule.members["trimmed-mean"].min_updates == 5
    assert "leaves out krum: it needs 7" in caplog.text


def test_every_rule_can_be_a_member_with_its_own_parameters_and_state():
    members = [
        *sorted(BUILT_IN.keys() - {"ensemble"}),
        {"rule": "median", "nnm": True},
        {"rule": "foolsgold", "divide_by_n": True},
    ]
    federation = Federation("ensemble", {"members": members, "f": 1, "racing": True})
    rows = federation.updates()
    outcome = federation.play(rows)
    assert {
        "nnm+median",
        "foolsgold",
        f"foolsgold#{len(members)}",
        "guard",
    } < outcome.candidates.keys()
    histories = [vector for key, vector in federation.vectors.items() if key.endswith("site-0")]
    assert_array_equal(histories, [rows[0], rows[0]])
    assert list(federation.notes) == ["guard", "screen-each", "screened-mean"]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([], "one or more"),
        ("krum", "a list"),
        (["meen"], "unknown rule 'meen'"),
        ([{"f": 1}], "member 1 needs a name"),
        ([{"rule": "krum", "m": 1}], "unknown krum parameter 'm'"),
        (["bulyan"], "no ensemble member can run on 10"),
    ],
)
def test_bad_members(members, message):
    with pytest.raises(ConfigError, match=message):
        Federation("ensemble", {"members": members})


def test_the_default_rule_follows_what_the_task_offers():
    blind, scored = make_task(validation=None), make_task(validation=None, evaluate=lambda _: 1)
    tasks = make_task(), make_task(train=None), scored, blind
    defaults = [default_rule(validator_for(task), 10) for task in tasks]
    assert defaults == ["guard", "guard", "ensemble", "screened-mean"]
    with pytest.raises(ConfigError, match="recipe"):
        Federation("fltrust", task=tasks[1])
    with pytest.raises(ConfigError, match="its loss"):
        Federation("guard", task=scored)


class Classifiers:
    """Margins for each candidate and example; NaN stands for an output that is not finite."""

    def __init__(self, seed, skills, examples, noise=0.3):
        random = np.random.default_rng(seed)
        shared = random.standard_normal(examples)
        self.margins = (
            shared + np.c_[skills] + noise * random.standard_normal((len(skills), examples))
        )
        self.order = random.permutation(examples)
        self.work = 0

    def __call__(self, candidate, examples):
        self.work += len(examples)
        margins = self.margins[candidate, examples]
        return None if np.isnan(margins).any() else (margins < 0, margins)

    def accuracies(self):
        return [-math.inf if np.isnan(row).any() else (row >= 0).mean() for row in self.margins]


@given(
    seed=st.integers(0, 999),
    skills=st.lists(st.sampled_from([0.0, 1.0, 1.02]), min_size=1, max_size=5),
    examples=st.sampled_from([1, 7, 256, 700, 2000]),
    noise=st.sampled_from([0, 0.01, 0.3]),
    broken=st.sets(st.integers(0, 4)),
)
def test_stopping_early_never_changes_the_winner(seed, skills, examples, noise, broken):
    judge = Classifiers(seed, skills, examples, noise)
    judge.margins[[index for index in broken if index < len(skills)], seed % examples] = np.nan
    winner, scores = exact_contest(judge, len(skills), judge.order)
    truth = judge.accuracies()
    assert (winner, scores[winner]) == (np.argmax(truth), max(truth))


def test_contests_save_work_and_racing_loses_little():
    exact_work, racing_work, regrets = [], [], []
    for seed in range(20):
        judge = Classifiers(seed, [0.95, 0.8, 1.0, 0.98], 5000)
        exact_contest(judge, 4, judge.order)
        exact_work.append(judge.work)
        judge.work = 0
        winner, _ = race(judge, 4, judge.order)
        racing_work.append(judge.work)
        regrets.append(max(judge.accuracies()) - judge.accuracies()[winner])
    assert np.mean(exact_work) < 3 * 5000
    assert np.mean(racing_work) < 4 / 3 * 5000
    assert np.mean(regrets) < 0.005


def test_a_race_whose_leader_breaks_goes_to_a_sound_candidate():
    judge = Classifiers(0, [0.0, 2.0], 2000)
    judge.margins[1, judge.order[900]] = np.nan
    assert race(judge, 2, judge.order)[0] == 0
