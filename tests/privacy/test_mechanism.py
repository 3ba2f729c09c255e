"""What one site can do to a private round, and what is refused."""

import numpy as np
import pytest
import torch

import fedserve
from fedserve.errors import ConfigError, UpdateRefused
from tests.cuda.shim.cupy import EmulatedCupy
from tests.cuda.test_engine import emulated
from tests.server.harness import federation, small_model

PRIVACY = {"clip": 2.0, "noise_multiplier": 1.0}
SEEDED = {"noise_seed": 1}


def linear():
    model = torch.nn.Linear(8, 4)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    return model


def examples(count=200):
    inputs = torch.randn(count, 8, generator=torch.Generator().manual_seed(0))
    return inputs, inputs[:, :4].argmax(1)


def helpful():
    return np.concatenate([np.zeros(4), np.eye(4, 8).reshape(-1)])


def by_score(model):
    return -float(np.square(np.asarray(model["weight"]) - 9 * np.eye(4, 8)).sum())


TASKS = {
    "fedavg": (small_model, lambda: None),
    "gradient": (linear, lambda: fedserve.Task(linear(), validation=examples())),
    "score": (small_model, lambda: fedserve.Task(small_model(), evaluate=by_score)),
}


def released(updates, kind="fedavg", settings=SEEDED, **run):
    """The flat model after a round, and its record. None declines."""
    make, task = TASKS[kind]
    run = {"privacy": PRIVACY, "min_clients": 2, **run}
    with federation(len(updates), make, task(), settings, **run) as f:
        for index, (round_, update) in enumerate(zip(f.open(), updates, strict=True)):
            try:
                round_.decline() if update is None else round_.submit(10**index, update)
            except UpdateRefused:
                assert np.isnan(update).any()
        record, weights = f.server.close_round(), f.server.weights()
    return np.concatenate([weights["bias"], weights["weight"].reshape(-1)]), record


def test_the_step_is_the_clipped_sum_over_clients_per_round_whoever_answers():
    updates = [np.full(36, 0.1), np.full(36, -1e30), None, np.eye(36)[0] * 5]
    noise, _ = released([np.zeros(36)] * 4)
    model, record = released(updates)
    assert model - noise == pytest.approx((0.1 - 2 / 6 + 2 * np.eye(36)[0]) / 4, abs=2e-4)
    assert [row.epsilon is not None for row in record.clients] == [True, True, False, True]
    assert record.clients[3].score == pytest.approx(2.5) and record.rule == "fedavg"


@pytest.mark.parametrize("kind", TASKS)
def test_one_site_moves_the_model_by_at_most_the_clip_over_m(kind):
    noise = np.random.default_rng(0)
    others = [helpful() * side + noise.standard_normal(36) for side in (1, 1, -1, 0)]
    without, _ = released([np.zeros(36), *others], kind)
    for own in (helpful() * 1e20, -helpful(), others[0], np.full(36, np.nan)):
        model, record = released([own, *others], kind)
        assert np.linalg.norm(model - without) <= 2 / 5 + 1e-3 and record.status == "committed"
    assert np.linalg.norm(released([helpful() * 9, *others], kind)[0] - without) > 0.399


@pytest.mark.parametrize("kind", ["gradient", "score"])
def test_the_default_with_validation_leaves_out_harm_and_accuses_nobody(kind):
    _, record = released([helpful(), -helpful(), helpful() * 10], kind)
    assert record.rule == "screen-each"
    assert [row.weight > 0 for row in record.clients] == [True, False, True]
    assert not any(row.is_incident for row in record.clients)


@pytest.mark.parametrize("update", [np.zeros(36), -helpful(), np.full(36, np.nan)])
def test_the_values_never_decide_whether_a_round_commits(update):
    model, record = released([update] * 2, "gradient")
    assert record.status == "committed" and model.all()
    assert all(row.epsilon == record.epsilon > 0 for row in record.clients)


def test_a_round_without_its_quorum_releases_nothing_and_costs_nothing():
    model, record = released([helpful(), None])
    assert record.status == "abandoned" and not model.any() and record.epsilon == 0


def test_the_noise_has_the_stated_size_and_owes_nothing_to_the_runs_seed():
    def noise():
        with federation(4, lambda: {"w": np.zeros(40_000, "f4")}, privacy=PRIVACY, seed=7) as f:
            f.play([0] * 4)
            return f.server.weights()["w"]

    first, second = noise(), noise()
    assert first.std() == pytest.approx(2 / 4, rel=0.03)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.04


def test_buffers_get_noise_and_integers_never_change():
    def model():
        return {"w": np.zeros(3, "f4"), "running_mean": np.zeros(3, "f4"), "n": np.zeros(2, "i4")}

    with federation(1, model, privacy=PRIVACY, buffers=["running_mean"]) as f:
        (round_,) = f.open()
        f.models[0]["n"] += 123
        f.models[0]["running_mean"] += 1000
        round_.submit(1)
        f.server.close_round()
        weights = f.server.weights()
    assert not weights["n"].any() and 0 < np.abs(weights["running_mean"]).max() < 20


@pytest.mark.parametrize("more", [{"transfer": "int8"}, {"optimizer": "fedadam"}, {}])
def test_the_card_gives_the_cpus_model(more):
    updates, card = [helpful() * 7, -helpful(), helpful() / 3], emulated(EmulatedCupy())
    on_card, _ = released(updates, settings={**SEEDED, "backend": card}, **more)
    assert on_card == pytest.approx(released(updates, **more)[0], abs=1e-3)


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        *(({"rule": rule}, "one site's update decide") for rule in ("median", "screened-mean")),
        ({"rule": "clipped-mean"}, "one site's update decide"),
        *(({"rule_params": {step: True}}, "no step before it") for step in ("nnm", "arc")),
        ({"rule_params": {"bucketing": 2}}, "no step before it"),
        ({"weighting": "examples"}, "count moves the model"),
        ({"scaffold": True}, "without noise"),
        ({"buffer_size": 2, "max_staleness": 1}, "speed decides"),
        ({"best_by": "accuracy"}, "would choose the model"),
        ({"early_stop_rounds": 3}, "would end the run"),
        ({"privacy": {"clip": 1}}, "needs noise_multiplier"),
        ({"privacy": {}}, "clip"),
        ({"privacy": {"clip": 1, "epsilon": 8}}, "needs `rounds`"),
        ({"privacy": {**PRIVACY, "epsilon": 0.1}}, "one round .* costs more"),
        ({"privacy": {**PRIVACY, "noise_multiplier": 0}}, "noise_multiplier"),
        ({"privacy": {**PRIVACY, "delta": 1}}, "delta"),
        ({"privacy": {**PRIVACY, "seed": 1}}, "unknown key"),
    ],
)
def test_what_would_void_the_guarantee_is_refused_at_start(run, reason):
    with pytest.raises(ConfigError, match=reason), federation(9, **{"privacy": PRIVACY, **run}):
        pass


def test_without_privacy_screen_each_is_the_mean_of_what_it_keeps():
    updates = [helpful(), -helpful(), helpful() * 3]
    model, _ = released(updates, "gradient", privacy=None, rule="screen-each")
    assert model == pytest.approx(helpful())
    _, record = released([-helpful()] * 2, "gradient", privacy=None, rule="screen-each")
    assert record.status == "abandoned"
