"""What each site has spent: what cannot lower it, and where it shows."""

import csv
import io
import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors import safe_open

import fedserve
from bench.privacy.audit import SABOTAGES, audit
from fedserve.errors import FedserveError, StateError
from fedserve.privacy.accounting import epsilon_of
from fedserve.server.monitor.trackers.base import scalars
from tests.ops.harness import cli, consortium
from tests.resilience import spending
from tests.server.harness import federation, live_server, small_model
from tests.store.runs import file_of, flip_bit, stored

PRIVACY = {"clip": 1.0, "noise_multiplier": 1.0}


def private(state, privacy=PRIVACY, **run):
    return federation(2, settings={"state_dir": state}, privacy=privacy, **run)


def test_no_restart_rollback_damage_or_new_config_lowers_it(tmp_path):
    with private(tmp_path) as f:
        assert [f.play([1, 2]).epsilon for _ in range(3)][-1] == pytest.approx(8.39, abs=0.005)
    cli("rollback", tmp_path, "--round", "1")
    with private(tmp_path, {"clip": 5.0, "noise_multiplier": 2.0}) as f:
        assert f.play([1, 2]).epsilon == epsilon_of(3.25, 1e-5)
    flip_bit(file_of(tmp_path, "model"))
    with private(tmp_path) as f:
        assert f.play([1, 2]).epsilon == epsilon_of(4.25, 1e-5)
    with stored(tmp_path) as run:
        assert run.checkpoint().version == 2
        assert set(run.spending().values()) == {(5, 4.25)}
    for other in (None, {**PRIVACY, "delta": 1e-3}):
        with (
            pytest.raises(StateError, match="was private with delta 1e-05"),
            private(tmp_path, other),
        ):
            pass


def test_a_run_that_began_without_noise_cannot_be_called_private(tmp_path):
    with private(tmp_path, None) as f:
        f.play([1, 2])
    with pytest.raises(StateError, match="was not private"), private(tmp_path):
        pass


def test_a_noisy_model_that_is_not_committed_is_paid_for():
    def evaluate(model):
        if model["bias"].any():
            raise ValueError("only zeros will do")
        return 0.0

    task = fedserve.Task(small_model(), evaluate=evaluate)
    with federation(2, task=task, privacy=PRIVACY, rule="fedavg") as f:
        record = f.play([1, 2])
    assert record.status == "abandoned" and record.epsilon == epsilon_of(1, 1e-5)


def test_a_budget_that_is_cut_in_mid_round_takes_the_site_out_of_it(tmp_path):
    with private(tmp_path) as f:
        f.play([1, 2])
        f.open()
    with private(tmp_path, {**PRIVACY, "epsilon": 5}) as f:
        assert f.server.is_over
        assert max(record.epsilon for record in f.server.history()) < 5


def test_spent_sites_are_not_selected_and_the_run_ends_when_too_few_are_left():
    def take_part(name):
        model, rounds = small_model(), 0
        with fedserve.Client(server.address, name) as client:
            assert client.privacy.epsilon == 0
            for round_ in client.rounds(model):
                assert client.privacy.rounds == rounds
                rounds += round_.submit(1, np.ones(36))
        return rounds, client.privacy, model["bias"].tobytes()

    privacy = {"clip": 1, "epsilon": 2, "rounds_per_site": 3}
    run = {"clients_per_round": 2, "min_clients": 2, "start_wait_seconds": 2, "privacy": privacy}
    with live_server(**run) as server, ThreadPoolExecutor(5) as pool:
        rounds, told, models = zip(*pool.map(take_part, "abcde"), strict=True)
        status = server.app.host.runs["default"].snapshot()
    assert sorted(rounds)[1:] == [3] * 4 and sum(rounds) == 2 * status.committed
    assert [(x.rounds, x.is_spent) for x in told] == [(count, count == 3) for count in rounds]
    assert 1.999 < max(x.epsilon for x in told) == status.privacy.epsilon <= 2
    assert status.state == "finished" and status.privacy.is_out_of_budget and len({*models}) == 1


def test_epsilon_shows_everywhere_and_what_noise_does_not_cover_stays_with_the_operator(tmp_path):
    run = {"privacy": {**PRIVACY, "epsilon": 7}}
    with consortium(tmp_path, 2, tls=False, run=run, http="127.0.0.1:0") as c:
        clients = [c.client(f"site-{index}") for index in range(2)]
        for _ in range(2):
            c.server.open_round()
            for client in clients:
                round_ = client.receive(small_model(), lambda _: {"accuracy": 0.4321})
                round_.submit(1, np.ones(36), metrics={"loss": 0.4321})
            record = c.server.close_round()
        status, text = c.run_status(), cli("status", c.state_dir)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        metrics = opener.open(f"{c.server.app.status.http}/metrics").read().decode()
        with pytest.raises(FedserveError, match="a promise to the sites"):
            cli("run", "set", "privacy.epsilon=99", "--config", c.state_dir)
    epsilon = epsilon_of(2, 1e-5)
    assert record.epsilon == status["privacy"]["epsilon"] == epsilon
    assert [(x["state"], x["epsilon"]) for x in status["sites"]] == [("spent", epsilon)] * 2
    assert "privacy: epsilon 6.573 of 7" in text and "0.4321" in text
    assert f'fedserve_privacy_epsilon{{run="default"}} {epsilon}' in metrics
    assert "0.4321" not in metrics and status["best"] is None
    tracked = {each.name: each.value for each in scalars(record)}
    assert tracked.keys() == {"server/epsilon", "server/round_seconds"}
    *_, row = csv.DictReader(io.StringIO(cli("audit", c.state_dir, "--format", "csv")))
    assert float(row["epsilon"]) == float(row["client_epsilon"]) == epsilon
    target = tmp_path / "model.safetensors"
    said = json.loads(cli("export", c.state_dir, target, "--round", "1", "--json"))
    with safe_open(target, "np") as file:
        assert float(file.metadata()["fedserve_epsilon"]) == said["epsilon"] == epsilon
        assert "fedserve_noise" not in file.metadata()


def test_an_export_says_if_the_noise_was_ever_seeded(tmp_path):
    with federation(
        2, settings={"state_dir": tmp_path / "s", "noise_seed": 0}, privacy=PRIVACY
    ) as f:
        f.play([1, 2])
    with private(tmp_path / "s") as f:
        f.play([1, 2])
    assert "seeded, so not private" in cli("export", tmp_path / "s", tmp_path / "model.pt")


@pytest.mark.heavy
def test_kills_and_a_rollback_leave_every_received_model_paid_for(tmp_path):
    assert spending.prove(tmp_path, kills=10, clients=2, seed=0).broken == []


@pytest.mark.heavy
@pytest.mark.parametrize("sabotage", SABOTAGES)
def test_an_audit_exceeds_the_stated_epsilon_only_if_the_mechanism_is_sabotaged(sabotage):
    stated, bound = audit(sabotage, trials=600, noise_seed=0)
    assert bound > stated / 4 and (bound > stated) == (sabotage != "none")
