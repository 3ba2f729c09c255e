"""Each run starts client processes, so each is used to show several things."""

import json

import pytest

from fedserve_lab.pool import WorkerFailed
from fedserve_lab.provenance import this_fedserve
from fedserve_lab.result import SimulationResult
from fedserve_lab.settings import Settings
from fedserve_lab.simulation import simulate

PLUGINS = "tests.lab.plugins"
EVERYTHING = {
    "rule": "ensemble",
    "rounds": 12,
    "attack": "alie",
    "attack_fraction": 0.2,
    "inflate": 100,
    "also": [{"attack": "label-flip", "attack_fraction": 0.1}],
    "dropout": 0.3,
    "stragglers": 0.3,
    "min_delay": 2,
    "max_delay": 2,
    "prox_mu": 0.1,
    "transfer": "bfloat16",
    "partial_work": 0.3,
    "evaluate_every": 5,
}


def run(out=None, workers=1, progress=None, **given):
    settings = Settings.parse({"task": f"{PLUGINS}:make_task", **given})
    return simulate(settings, out, workers, progress)


def clients(result):
    return [(row, client) for row in result.rounds for client in row.record.clients]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("simulation")


@pytest.fixture(scope="module")
def troubled(out):
    return run(out, **EVERYTHING)


def test_the_result_does_not_depend_on_the_workers(troubled):
    def story(result):
        return [(r.record.model_hash, r.record.clients, r.accuracy) for r in result.rounds]

    reported = []
    other = run(workers=3, progress=lambda row, total: reported.append((row, total)), **EVERYTHING)
    assert story(other) == story(troubled)
    assert reported == [(row, 12) for row in other.rounds]


def test_result_json_holds_the_whole_result(troubled, out):
    assert SimulationResult.load(out) == troubled
    saved = json.loads((out / "result.json").read_text())
    assert saved["version"] == 1
    assert saved["final_accuracy"] == troubled.rounds[-1].accuracy > 0.8
    assert [row.record.number for row in troubled.rounds if row.accuracy] == [5, 10, 12]


def test_stragglers_deliver_exactly_when_due(troubled):
    histories = {}
    for _, client in clients(troubled):
        histories[client.client_id] = histories.get(client.client_id, "") + client.status[0]
    slow = [history for history in histories.values() if "p" in history]
    assert len(slow) == 6
    assert all(history.replace("ppa", "").replace("m", "") in ("", "p", "pp") for history in slow)
    assert {client.staleness for _, client in clients(troubled)} == {0, 2}


def test_dropouts_are_missing_and_cost_no_waiting(troubled):
    assert 20 <= sum(client.status == "missing" for _, client in clients(troubled)) <= 52
    assert troubled.seconds["total"] < 100  # one deadline is 600 s


def test_the_result_names_who_really_attacked(troubled):
    for row in troubled.rounds:
        arrived = {client.client_id for client in row.record.clients if client.status == "accepted"}
        assert arrived & set(row.attackers) == arrived & set(troubled.affected)
    inflating = {c.client_id for _, c in clients(troubled) if c.reported_examples == 2000}
    assert len(inflating) == 4
    assert inflating <= set(troubled.affected)


def test_a_users_attack_reaches_a_users_rule():
    result = run(rule=f"{PLUGINS}:Shortest", attack=f"{PLUGINS}:Constant", attack_strength=77)
    for row, client in clients(result):
        assert row.record.chosen == "shortest"
        assert (client.score == 77) == (client.client_id in result.affected)


def test_the_oracle_is_fedavg_without_the_attackers():
    result = run(rule="oracle", attack="random-update", attack_fraction=0.5)
    for _, client in clients(result):
        assert client.status == ("declined" if client.client_id in result.affected else "accepted")
    assert result.final_accuracy > 0.8


def test_the_validation_only_control_sees_no_client():
    result = run(rule="validation-only", attack="sign-flip", dropout=1)
    assert {(c.client_id, c.reported_examples) for _, c in clients(result)} == {("validation", 100)}
    assert result.final_accuracy > 0.8


def test_updates_that_overflow_are_refused_and_the_run_goes_on():
    result = run(rule="fedavg", attack=f"{PLUGINS}:Constant", attack_strength=1e300)
    assert {c.client_id for _, c in clients(result) if c.status == "refused"} == {*result.affected}
    assert result.final_accuracy > 0.8


@pytest.mark.parametrize(
    ("trouble", "message"),
    [("raise", r"ValueError in train_or_fail, line \d+: no such column"), ("die", "status 7")],
)
def test_a_failing_client_process_ends_the_run_with_its_cause(trouble, message):
    with pytest.raises(WorkerFailed, match=message):
        run(rule="fedavg", task_params={"trouble": trouble})


def test_a_task_without_classes_is_scored_by_its_negated_loss():
    result = run(task=f"{PLUGINS}:make_regression", rule="median")
    assert result.rounds[0].accuracy < result.final_accuracy <= 0
    assert result.final_accuracy > -0.01


def test_the_lab_scores_with_the_tasks_evaluate_as_the_server_does():
    result = run(task=f"{PLUGINS}:make_evaluated", rule="ensemble")
    assert [row.accuracy for row in result.rounds] == [
        row.record.validation_score for row in result.rounds
    ]
    assert result.final_accuracy == pytest.approx(103, abs=0.1)
    assert result.made_by == this_fedserve()
