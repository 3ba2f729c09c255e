"""`status` says what each site is really doing, and what really happened."""

import time
from contextlib import nullcontext

import numpy as np
import pytest

import fedserve
from fedserve.history import NO_WEIGHT, RUN_STOPPED
from fedserve.server.monitor.incidents import incidents
from tests.ops.harness import cli, consortium, submit
from tests.server.harness import federation, names, small_model, wait_for


def states(group):
    return {site["name"]: site["state"] for site in group.run_status()["sites"]}


def test_each_enrolled_site_is_named_with_its_state(tmp_path):
    with consortium(tmp_path, 3, limits={"idle_seconds": 0.5}) as group:
        group.enrol("never", "revoked", "misfit")
        group.operator.revoke("revoked")
        with pytest.raises(fedserve.ConnectionFailed):
            group.client("revoked").receive(small_model())
        with pytest.raises(fedserve.UpdateRefused), group.client("misfit") as client:
            client.receive({"weight": np.zeros(1, np.float32)})
        done, _killed, gone = group.open(clients := list(map(group.client, names(3))))
        assert states(group)["site-1"] == "training"
        submit(done)
        gone.decline()
        clients[2].close()
        wait_for(lambda: group.run_status()["connected"] == 0, 10)
        assert states(group) == {
            "revoked": "turned-away",
            "site-1": "silent",
            "never": "absent",
            "site-0": "absent",
            "misfit": "left",
            "site-2": "left",
        }
        sites = {site["name"]: site for site in group.run_status()["sites"]}
        assert (
            sites["never"]["last_heard"] is None
            and time.time() - sites["site-1"]["last_heard"] < 60
        )
        lines = [" ".join(line.split()) for line in cli("status", group.state_dir).splitlines()]
    assert "never absent never" in lines
    assert any(x.startswith("revoked turned-away") and x.endswith("are revoked") for x in lines)
    assert any(x.startswith("misfit left") and "shape" in x for x in lines)


def test_a_site_that_keeps_missing_the_deadline_raises_an_alert(tmp_path):
    with consortium(tmp_path, 3) as group:
        clients = list(map(group.client, names(3)))
        for present, expected in ((2, False), (2, False), (2, True), (3, False)):
            assert all(map(submit, group.open(clients[:present])))
            group.server.close_round()
            alert = group.run_status()["alert"]
            assert bool(alert and "site-2 (missing)" in alert["text"]) == expected


def test_a_refused_site_is_not_shown_as_trusted(tmp_path):
    with consortium(tmp_path, 4, run={"rule": "tests.ops.harness:Judge"}) as group:
        clients = list(map(group.client, names(4)))
        for value in (1, np.nan, np.nan):
            first, *others = group.open(clients)
            assert all(map(submit, others))
            with pytest.raises(fedserve.UpdateRefused) if value != 1 else nullcontext():
                submit(first, value)
            group.server.close_round()
        (row,) = [row for row in group.run_status()["clients"] if row["client_id"] == "site-0"]
    assert (row["standing"], row["incidents"], row["last_incident"]) == (None, 2, 3)


def test_a_stop_and_a_rollback_are_told_as_what_they_were(tmp_path):
    with federation(3, settings={"state_dir": tmp_path}) as sites:
        sites.play([1, 1, 1])
        submit(sites.open()[0])
        cli("run", "stop", "-c", tmp_path)
        record = sites.server.history()[-1]
        assert record.reason == "the operator stopped the run"
        assert not any(row.is_incident for row in record.clients)
    before = time.time()
    cli("rollback", tmp_path, "--round", 0)
    with federation(3, settings={"state_dir": tmp_path}) as sites:
        assert sites.server.history()[0].rolled_back_at >= before


@pytest.mark.parametrize(("rule", "used"), [("krum", 1), ("multi-krum", 4)])
def test_an_update_with_no_weight_has_a_reason_but_is_no_incident(rule, used):
    with federation(5, rule=rule) as sites:
        record = sites.play([1, 2, 3, 4, 5])
    reasons = [row.reason for row in record.clients if row.weight == 0]
    assert reasons == [
        f"the rule gave it no weight: it takes only the most central {used} of 5 updates"
    ] * (5 - used)
    assert record.updates_used == used and not any(row.is_incident for row in record.clients)


def test_every_incident_can_be_found_page_by_page(tmp_path):
    with federation(3, settings={"state_dir": tmp_path}, rule="fedavg") as sites:
        for number in range(1, 61):
            for index, round_ in enumerate(sites.open()):
                round_.decline("busy") if index == (2 if number == 1 else 1) else submit(round_)
            sites.server.close_round()
    folder = tmp_path / "runs/default"
    first, before = incidents(folder, "", None)
    rest, end = incidents(folder, "", before)
    assert [each.round for each in first + rest] == list(range(60, 0, -1)) and end is None
    assert incidents(folder, "SITE-2", None) == ([(1, "site-2", "declined", "busy")], None)


@pytest.mark.parametrize("words", [NO_WEIGHT, RUN_STOPPED])
def test_a_site_cannot_word_its_decline_so_as_to_hide_it(words):
    with federation(1) as f:
        f.open()[0].decline(words)
        assert f.server.close_round().clients[0].is_incident
