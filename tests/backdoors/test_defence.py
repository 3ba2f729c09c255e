"""The default rule against a backdoor of ordinary length, through a real server."""

import logging
import shutil
from dataclasses import replace

import pytest
from torch import nn

from fedserve.store.reader import RunReader
from tests.backdoors.garments import ATTACKERS, TARGET, make_task, play, rates, same_weights, served


def finding(run):
    (record,) = [record for record in run.records if any(b.trigger for b in record.backdoors)]
    return record


def test_it_removes_the_backdoor_and_keeps_the_accuracy(defended, undefended, clean):
    (accuracy, rate), (open_accuracy, open_rate) = (
        rates(defended.weights),
        rates(undefended.weights),
    )
    assert open_rate > 0.8
    assert rate < rates(clean.weights)[1] + 0.05
    assert accuracy > open_accuracy - 0.02


def test_it_names_the_attackers_and_nobody_else(defended):
    blamed = {site for record in defended.records for b in record.backdoors for site in b.blamed}
    assert blamed == set(ATTACKERS)
    last = {client.client_id: client for client in defended.records[-1].clients}
    assert {site for site, row in last.items() if row.standing != "trusted"} == blamed
    for site in blamed:
        assert last[site].weight == 0 and f"a backdoor to class {TARGET}" in last[site].reason


def test_the_record_says_what_was_found_and_when_the_server_trained(defended, undefended):
    record = finding(defended)
    (backdoor,) = record.backdoors
    assert (backdoor.target, backdoor.found_in, backdoor.repaired) == (TARGET, record.number, True)
    assert f"a backdoor to class {TARGET} was found" in record.alert
    hashes = zip(defended.records, undefended.records, strict=True)
    assert next(a.number for a, b in hashes if a.model_hash != b.model_hash) == record.number
    with RunReader(defended.state / "runs/default") as stored:
        assert list(stored.history()) == defended.records
        assert rates(stored.kept_model(backdoor.last_clean_round)[1].tensors())[1] < 0.5


@pytest.mark.heavy
def test_a_run_in_which_nothing_is_found_is_left_exactly_as_it_was(clean):
    with served(rule_params={"backdoors": False}) as group:
        records = [play(group, attackers=()) for _ in clean.records]
    assert [each.model_hash for each in records] == [each.model_hash for each in clean.records]
    assert not any(record.alert or record.backdoors for record in clean.records)
    with RunReader(clean.state / "runs/default") as stored:
        assert stored.fact("notes")["backdoors"]["turn"] > 2, "it did search"


@pytest.mark.heavy
def test_restarts_around_the_finding_change_no_bit(defended, tmp_path):
    found = finding(defended).number
    for rounds in (found - 1, 1, 1, len(defended.records) - found - 1):
        with served({"state_dir": tmp_path}) as group:
            for _ in range(rounds):
                play(group)
            weights = group.server.weights()
    assert same_weights(weights, defended.weights)


def test_a_stored_run_can_turn_the_search_on(undefended, tmp_path):
    with served({"state_dir": shutil.copytree(undefended.state, tmp_path / "state")}) as group:
        assert play(group).repaired_classes == [TARGET]


def test_a_repair_skips_the_server_optimiser(tmp_path):
    with served({"state_dir": tmp_path}, optimizer={"name": "fedavgm", "beta1": 0.5}) as group:
        repaired = next(r.number for _ in range(24) if (r := play(group)).repaired_classes)
    with RunReader(tmp_path / "runs/default") as stored:
        assert stored.blob("optimizer", repaired - 1) and not stored.blob("optimizer", repaired)


@pytest.mark.heavy
def test_an_ensemble_reports_what_its_guard_finds_whichever_member_wins():
    with served(rule="ensemble", rule_params={"members": ["fedavg", "guard"]}) as group:
        records = [record for _ in range(20) if (record := play(group)).backdoors]
    assert {record.chosen for record in records} == {"fedavg", "guard"}
    assert not any(record.repaired_classes for record in records if record.chosen == "fedavg")


class Picky(nn.Flatten):
    """Fails on what only a search gives it, once the start-up trial is over."""

    def forward(self, images):
        if images.requires_grad and len(images) > 8:
            raise ValueError("such an image cannot be")
        return images.flatten(1)


def test_a_model_that_fails_on_triggers_costs_no_round(caplog):
    task = make_task()
    task = replace(task, model=nn.Sequential(Picky(), *task.model[1:]))
    with caplog.at_level(logging.WARNING), served(task=task) as group:
        records = [play(group, attackers=()) for _ in range(4)]
    assert [(record.status, record.alert) for record in records] == [("committed", None)] * 4
    assert "incomplete: the task's code failed: ValueError: such an image" in caplog.text


@pytest.mark.parametrize("given", ["no", 0.5])
def test_the_switch_must_be_true_or_false(given):
    with pytest.raises(ValueError, match="backdoors"), served(rule_params={"backdoors": given}):
        pass
