"""`guard` and FLTrust on a small real problem."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fedserve.rounds.sampling import sample
from fedserve.rules.guard.rule import Guard
from tests.rules.federation import SHARD, Federation, make_task

LEARNT = 0.8


def scaled(federation, factor, attackers):
    rows = federation.updates()
    rows[:attackers] *= factor
    return rows


def test_honest_clients_all_count_and_the_weights_do_not_shrink():
    federation = Federation("guard")
    for _ in range(12):
        rows = federation.updates()
        outcome = federation.play(rows)
        assert not outcome.excluded and outcome.alert is None
        assert outcome.weights.sum() == pytest.approx(1)
        assert_allclose(outcome.update, outcome.weights @ rows, atol=1e-6)  # clients' work only
    assert federation.accuracy() > LEARNT
    assert outcome.estimated_attackers == 0


@pytest.mark.parametrize(
    "attack",
    [
        lambda federation: federation.updates(flipped=range(8)),
        lambda federation: scaled(federation, -1, 8),
        lambda federation: scaled(federation, -10, 8),
    ],
    ids=["label flip", "sign flip", "boosted sign flip"],
)
def test_a_hostile_majority_is_outweighed_and_chosen_less_often(attack):
    federation = Federation("guard")
    for _ in range(12):
        outcome = federation.play(attack(federation))
    assert federation.accuracy() > LEARNT
    assert outcome.weights[8:].sum() > 0.8
    assert outcome.estimated_attackers == 8
    chances = federation.rule.sampling_weights(federation.notes)
    assert all(0 < chances[f"site-{client}"] < 0.5 for client in range(8))
    assert chances["site-8"] == chances["site-9"] == 1


def test_a_round_with_no_honest_client_does_no_harm():
    federation = Federation("guard")
    for _ in range(3):
        federation.play()
    before = federation.accuracy()
    outcomes = [federation.play(federation.updates(flipped=range(10))) for _ in range(10)]
    assert federation.accuracy() > before - 0.03
    assert any("labels" in (outcome.alert or "") for outcome in outcomes)


@pytest.mark.parametrize("enrolled", [False, True])
def test_boosted_updates_are_dropped_whatever_count_they_claim(enrolled):
    federation = Federation("guard", enrolled=enrolled)
    for _ in range(8):
        # The gate allows about 2.5 times for skewed labels here, and refuses 4 times untested.
        outcome = federation.play(scaled(federation, 3.5, 6), claims=[10**6] * 6 + [SHARD] * 4)
        assert sorted(outcome.excluded) == list(range(6))
        assert not outcome.weights[:6].any()
    assert "times as long" in outcome.excluded[0]
    assert outcome.standing[0] == "excluded"


def test_a_gated_client_stays_out_and_then_earns_its_way_back():
    federation = Federation("guard")
    for _ in range(3):
        federation.play(scaled(federation, 5, 1))
    later = [federation.play() for _ in range(5)]
    assert "too long in 3 of its last 4 rounds" in later[0].excluded[0]
    assert later[-1].weights[0] > 0 and later[-1].standing[0] == "trusted"


@pytest.mark.parametrize("factor", [0, 0.1, 0.5, 0.65])
def test_small_updates_cannot_shut_out_honest_clients(factor):
    federation = Federation("guard")
    for _ in range(6):
        assert not federation.play(scaled(federation, factor, 7)).excluded


def test_enrolled_sites_are_judged_by_their_size():
    federation = Federation("guard", sizes=[50, 75, 100, 200, 400, 1000], enrolled=True)
    for _ in range(6):
        outcome = federation.play()
        assert not outcome.excluded
    assert outcome.weights[-1] > outcome.weights[0]


def test_an_unenrolled_large_site_gets_in_but_no_longer_than_the_gate():
    federation = Federation("guard", sizes=[SHARD] * 5 + [4 * SHARD])
    outcomes = [federation.play() for _ in range(5)]
    assert "enrol its size" in outcomes[0].excluded[5]
    assert outcomes[-1].standing[5] == "large"
    assert outcomes[-1].weights[5] > 0 and outcomes[-1].weights.sum() < 1


def test_a_site_that_is_always_just_over_the_gate_is_not_out_for_good():
    federation = Federation("guard")
    federation.play()
    reference = federation.notes["reference"] | {"due": 99, "skews": [1.0]}
    federation.notes["reference"] = reference
    outcomes = []
    for _ in range(3):
        rows = federation.updates()
        rows *= reference["norm"] / np.linalg.norm(rows, axis=1, keepdims=True)
        rows[0] *= 1.5
        outcomes.append(federation.play(rows))
    assert [0 in outcome.excluded for outcome in outcomes] == [True, True, False]


def test_a_task_that_states_no_client_size_still_learns():
    task = make_task(client_examples=None, validation=[x[:50] for x in make_task().validation])
    federation = Federation("guard", task=task, sizes=[1500] * 3)
    assert not federation.play().excluded


def test_everyone_gated_round_after_round_is_reported_with_the_likely_cause():
    federation = Federation("guard")
    outcomes = [federation.play(scaled(federation, 50, 10)) for _ in range(3)]
    assert all(outcome.update is None for outcome in outcomes)
    assert "client_examples" in outcomes[-1].alert


def test_a_claimed_count_cannot_leave_batch_norm_a_batch_of_one():
    validation = [part[:50] for part in make_task().validation]
    task = make_task(batch_norm=True, client_examples=None, validation=validation)
    assert Federation("guard", task=task, sizes=[100] * 3).play(claims=[76, 100, 100]).weights.any()


def test_a_recipe_that_does_nothing_is_reported():
    outcome = Federation("guard", task=make_task(train=lambda *_: None)).play()
    assert outcome.update is None and "`train`" in outcome.alert


@pytest.mark.parametrize("rule", ["guard", "fltrust"])
def test_a_restart_changes_nothing(rule):
    steady, restarted = Federation(rule), Federation(rule)
    for _ in range(8):
        restarted.restart()
        rows = scaled(steady, 3 if steady.number < 3 else 1, 2)
        assert_array_equal(steady.play(rows).update, restarted.play(rows).update)


@pytest.mark.parametrize("rule", ["guard", "fltrust", "ensemble"])
@pytest.mark.parametrize("value", [0, 1e-45, 1e30, -3.4e38])
@pytest.mark.parametrize("hostile", [3, 7])
@pytest.mark.parametrize("only_buffers", [False, True])
def test_no_finite_update_makes_a_rule_raise(rule, value, hostile, only_buffers):
    federation = Federation(rule, task=make_task(batch_norm=True), sizes=[50] * 7)
    rows = federation.updates()
    rows[:hostile, federation.layout.parameter_count * only_buffers :] = value
    for _ in range(2 if rule == "guard" else 1):
        federation.play(rows)
        assert federation.state.non_finite_tensor() is None
    if rule == "guard":
        assert np.abs(federation.state.floats).max() < 100


@pytest.mark.parametrize("poison", [-0.999, 1e30])
def test_buffers_are_averaged_without_the_poisoned_ones(poison):
    federation = Federation("guard", task=make_task(batch_norm=True))
    buffers = slice(federation.layout.parameter_count, None)
    for _ in range(3):
        federation.play()
    rows = federation.updates()
    rows[:6, buffers] = poison * federation.state.floats[buffers]
    moved, honest = federation.play(rows).update[buffers], rows[6:, buffers]
    assert (moved >= honest.min(axis=0) - 1e-6).all() and (moved <= honest.max(axis=0) + 1e-6).all()


def test_fltrust_weighs_by_agreement_and_ignores_length():
    plain, attacked = Federation("fltrust"), Federation("fltrust")
    rows = plain.updates()
    rows[0] *= -1
    expected = plain.play(rows)
    boosted = np.vstack([1000 * rows[:2], rows[2:]])
    assert_allclose(attacked.play(boosted).update, expected.update, atol=1e-6)
    assert expected.weights[0] == 0 and (expected.weights[1:] > 0).all()
    lengths = expected.weights * np.linalg.norm(rows, axis=1)
    assert_allclose(lengths / lengths.sum(), expected.scores / expected.scores.sum(), rtol=1e-4)


def test_fltrust_stands_still_when_it_trusts_nobody():
    federation = Federation("fltrust")
    assert not federation.play(-federation.updates()).update.any()


def test_selection_reads_only_the_records_of_the_clients_that_are_there():
    class Watched(dict):
        def __getitem__(self, client):
            read.append(client)
            return super().__getitem__(client)

        def __iter__(self):
            raise AssertionError("every record was read")

        items = values = __iter__

    read, records = [], Watched({f"site-{index}": "ggggg" for index in range(20_000)})
    weights = Guard().sampling_weights({"records": records})
    assert sample(["site-1", "site-2", "new"], 1, 0, 1, weights) == ["new"]
    assert sorted(read) == ["new", "site-1", "site-2"]
