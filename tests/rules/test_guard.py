"""`guard` and FLTrust on a small real problem."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn.functional import cross_entropy

from fedserve.rounds.sampling import sample
from fedserve.rules.base import RoundContext
from fedserve.rules.guard.fit import fit_shares
from fedserve.rules.guard.ledger import Record
from fedserve.rules.guard.probe import Probe
from fedserve.rules.guard.rule import Guard
from tests.rules.federation import BACKEND, CLASSES, FEATURES, SHARD, Federation, blobs, make_task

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
    for number in range(14):
        outcome = federation.play(attack(federation))
        assert number < 5 or outcome.estimated_attackers == 8
    assert federation.accuracy() > LEARNT
    assert outcome.weights[8:].sum() > 0.8
    chances = federation.rule.sampling_weights(federation.notes)
    assert all(0 < chances[f"site-{client}"] < 0.5 for client in range(8))
    assert chances["site-8"] == chances["site-9"] == 1


def test_rounds_with_no_honest_client_are_braked_and_reported():
    federation = Federation("guard")
    for _ in range(3):
        federation.play()
    before = federation.accuracy()
    outcomes = [federation.play(federation.updates(flipped=range(10))) for _ in range(10)]
    assert federation.accuracy() > before - 0.06
    assert any("labels" in (outcome.alert or "") for outcome in outcomes)


@pytest.mark.parametrize("enrolled", [False, True])
def test_boosted_updates_are_dropped_whatever_count_they_claim(enrolled):
    federation = Federation("guard", enrolled=enrolled)
    for _ in range(8):
        outcome = federation.play(scaled(federation, 50, 6), claims=[10**6] * 6 + [SHARD] * 4)
        assert sorted(outcome.excluded) == list(range(6))
        assert not outcome.weights[:6].any()
    assert "times as long" in outcome.excluded[0]
    assert outcome.standing[0] == "excluded"


@pytest.mark.parametrize(
    "fault",
    [
        lambda federation: scaled(federation, 20, 1),
        lambda federation: scaled(federation, -1, 1),
        lambda federation: scaled(federation, 0, 1),
        lambda federation: federation.updates(flipped=[0]),
    ],
    ids=["boosted", "reversed", "idle", "wrong labels"],
)
def test_a_faulty_site_is_named_with_what_to_check_and_earns_its_way_back(fault):
    federation = Federation("guard")
    for _ in range(6):
        outcome = federation.play(fault(federation))
    assert list(outcome.excluded) == [0] and "; check " in outcome.excluded[0]
    assert outcome.standing[0] == "excluded" and outcome.weights[0] == 0
    later = [federation.play() for _ in range(15)]
    assert later[-1].weights[0] > 0 and set(later[-1].standing.values()) == {"trusted"}


def test_a_site_that_turns_hostile_late_is_named_too():
    federation = Federation("guard")
    for _ in range(15):
        federation.play()
    outcomes = [federation.play(federation.updates(flipped=[0, 1])) for _ in range(4)]
    assert sorted(outcomes[-1].excluded) == [0, 1] and outcomes[-1].standing[0] != "trusted"


def test_a_site_with_only_a_rare_class_is_no_suspect():
    common = [0] * 4 + [1] * 4 + [2] * 4 + [3]
    federation = Federation("guard", task=make_task(validation=blobs(600, 1, common)))
    for _ in range(10):
        rows = federation.updates(classes_of=lambda client: common if client else [3])
        assert federation.play(rows).standing[0] == "trusted"


@pytest.mark.parametrize(("grows", "is_kept"), [(1, True), (12, False)])
def test_a_site_may_keep_its_length_while_the_others_shrink_but_not_leap(grows, is_kept):
    federation = Federation("guard", task=make_task(train=None))
    for _ in range(3):
        federation.play()
    for _ in range(4):
        rows = 0.2 * federation.updates()
        rows[0] *= 5 * grows
        outcome = federation.play(rows)
        assert (outcome.weights[0] > 0.09) == is_kept


def test_an_update_that_undoes_training_gains_no_weight_by_shortening_the_step():
    federation = Federation("guard")
    rows = 100 * federation.updates()
    rows[0] = -rows[1:].mean(axis=0)
    matrix, start, model = BACKEND.matrix(rows), np.full(10, 0.1), federation.state.floats
    federation.validator.set_state(federation.state)
    context = RoundContext(list("abcdefghij"), start, model=model, validator=federation.validator)

    def share(undoing):
        probe = Probe(context, 600)
        surveyed = probe.slopes_by_fold(0 * model, matrix)
        return fit_shares(matrix, np.ones(10), start, surveyed, undoing, probe, 8).shares[0]

    assert share(np.zeros(10, bool)) > 0.2 > 0.15 > share(np.arange(10) == 0)


def test_wrong_labels_are_outweighed_at_once_when_every_site_has_two_classes():
    def pair(client):
        return [client % CLASSES, (client + 1 + client // CLASSES) % CLASSES]

    federation = Federation("guard")
    for _ in range(10):
        outcome = federation.play(federation.updates(flipped=range(5), classes_of=pair))
        assert outcome.weights[:5].sum() < 0.4 and set(outcome.excluded) <= set(range(5))


def test_favouring_a_class_for_every_example_is_no_confusion():
    federation = Federation("guard")
    for _ in range(3):
        federation.play()
    rows = federation.updates(flipped=[0])[:3]
    rows[2] = 0
    rows[2, {s.name: span for s, span in federation.layout.floats}["3.bias"].start] = 1
    _, [found] = federation.validator.slopes(
        federation.state.floats, [np.arange(600)], BACKEND.matrix(rows), confusions=True
    )
    assert found[0] > 0 > found[1] and found[2] == pytest.approx(0, abs=1e-6)


def test_copies_of_one_update_count_once():
    federation = Federation("guard")
    rows = federation.updates()
    rows[[4, 7]] = rows[2]
    outcome = federation.play(rows)
    assert sorted(outcome.excluded) == [4, 7] and "a copy" in outcome.excluded[4]
    assert not federation.play(rows[[0] * 10]).excluded


def test_validation_and_a_loss_are_enough():
    federation = Federation("guard", task=make_task(train=None))
    for _ in range(12):
        outcome = federation.play(scaled(federation, -10, 5))
    assert federation.accuracy() > LEARNT and sorted(outcome.excluded) == list(range(5))


@pytest.mark.parametrize("factor", [0.02, 0.3, 3])
def test_a_learning_rate_that_the_server_does_not_know_accuses_nobody(factor):
    task = make_task()
    rate = task.config["learning_rate"] / factor
    federation = Federation("guard", task=task)
    federation.validator.config["learning_rate"] = rate
    assert not any(federation.play().excluded for _ in range(10))
    assert federation.accuracy() > LEARNT


def test_a_task_whose_loss_goes_to_nothing_accuses_nobody(monkeypatch):
    monkeypatch.setattr("tests.rules.federation._CENTRES", 10 * np.eye(CLASSES, FEATURES))
    federation = Federation("guard", sizes=[20, 50, 100, 400])
    outcomes = [federation.play() for _ in range(30)]
    assert federation.validator.loss(federation.state.floats, np.arange(600)) < 0.01
    assert not any(outcome.excluded or outcome.alert for outcome in outcomes)


def test_records_of_format_1_keep_their_standing():
    federation = Federation("guard")
    letters = {"site-0": "ggggg", "site-1": "..ooo", "site-2": "g....", "site-3": "lllll"}
    federation.notes = {"records": letters, "reference": {"size": 100}, "brake": {}, "idle": 0}
    chances = federation.rule.sampling_weights(federation.notes)
    assert [chances[site] < 1 for site in letters] == [True, True, False, False]
    outcome = federation.play()
    assert list(outcome.excluded) == [0] and outcome.standing[0] == "excluded"
    assert "records" not in federation.notes and len(federation.notes["sites"]) == 10


@pytest.mark.parametrize("factor", [0, 0.1, 0.5, 0.65])
def test_small_updates_cannot_shut_out_honest_clients(factor):
    federation = Federation("guard")
    for _ in range(6):
        assert set(federation.play(scaled(federation, factor, 7)).excluded) <= set(range(7))


def test_enrolled_sites_are_judged_by_their_size():
    federation = Federation("guard", sizes=[50, 75, 100, 200, 400, 1000], enrolled=True)
    for _ in range(6):
        outcome = federation.play()
        assert not outcome.excluded
    assert outcome.weights[-1] > outcome.weights[0]


def test_an_unenrolled_large_site_counts_as_under_fedavg():
    federation = Federation("guard", {"steps": 0}, sizes=[SHARD] * 5 + [5 * SHARD])
    for _ in range(8):
        assert_allclose(federation.play().weights, [0.1] * 5 + [0.5], rtol=1e-6)


def test_a_claim_beyond_belief_earns_a_typical_weight():
    outcome = Federation("guard", {"steps": 0}).play(claims=[10**6] * 6 + [SHARD] * 4)
    assert_allclose(outcome.weights, 0.1, rtol=1e-6)


def test_a_task_that_states_no_client_size_still_learns():
    task = make_task(client_examples=None, validation=[x[:50] for x in make_task().validation])
    federation = Federation("guard", task=task, sizes=[1500] * 3)
    assert not federation.play().excluded


def test_a_round_of_nothing_but_ruinous_updates_is_reported_with_the_likely_cause():
    federation = Federation("guard")
    outcome = federation.play(scaled(federation, -50, 10))
    assert outcome.update is None and "learning rate" in outcome.alert


def test_a_claimed_count_cannot_leave_batch_norm_a_batch_of_one():
    validation = [part[:50] for part in make_task().validation]
    task = make_task(batch_norm=True, client_examples=None, validation=validation)
    assert Federation("guard", task=task, sizes=[100] * 3).play(claims=[76, 100, 100]).weights.any()


@pytest.mark.parametrize("examples", [1, 3, 65, 600])
def test_a_rare_class_and_few_examples_cause_no_fault_in_batch_norm(examples):
    inputs, targets = (part[:examples] for part in make_task().validation)
    targets = np.where(np.arange(examples), 0, 1)
    task = make_task(batch_norm=True, validation=(inputs, targets))
    federation = Federation("guard", task=task, sizes=[SHARD] * 4)
    for _ in range(5):
        federation.play(scaled(federation, -2, 1))
    assert not federation.validator.take_faults()


def test_a_loss_that_is_undefined_on_some_folds_still_shows_harm():
    def of_one_class(outputs, targets):
        chosen = (targets == 0) & (outputs.detach().sum(1) * 1000 % 1 < 0.4)
        return cross_entropy(outputs, targets) * chosen.sum() / chosen.sum()

    federation = Federation("guard", task=make_task(loss=of_one_class))
    for _ in range(6):
        outcome = federation.play(scaled(federation, -1, 2))
    assert sorted(outcome.excluded) == [0, 1] and not federation.validator.take_faults()


def test_a_recipe_that_does_nothing_costs_only_its_clue():
    outcome = Federation("guard", task=make_task(train=lambda *_: None)).play()
    assert outcome.weights.all()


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


@pytest.mark.parametrize("poison", [-1, 2, 1e30])
def test_buffers_are_averaged_without_the_poisoned_ones(poison):
    federation = Federation("guard", task=make_task(batch_norm=True))
    buffers = slice(federation.layout.parameter_count, None)
    for _ in range(3):
        federation.play()
    for _ in range(8):
        rows = federation.updates()
        rows[:6, buffers] = poison
        federation.play(rows)
    assert federation.accuracy() > LEARNT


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

    accused = Record(cause="too long").stored()
    read, records = [], Watched({f"site-{index}": accused for index in range(20_000)})
    weights = Guard().sampling_weights({"sites": records})
    assert sample(["site-1", "site-2", "new"], 1, 0, 1, weights) == ["new"]
    assert sorted(read) == ["new", "site-1", "site-2"]
