"""Drives a real server and real clients through any sequence of answers, faults and crashes."""

import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import fedserve
from fedserve.client.connection import Connection
from fedserve.errors import TaskError
from tests.engine import masked
from tests.server.harness import free_port, names

SITES = names(5)
MOST_ROUNDS_TO_RECOVER = 8


def filled_with(value):
    return lambda model: [parameter.data.fill_(value) for parameter in model.parameters()]


CONDUCT = {
    "honest": lambda model: None,
    "huge": filled_with(1e30),
    "largest": filled_with(np.finfo(np.float32).max),
    "reversed": lambda model: model.weight.data.mul_(-3),
    "nan": filled_with(np.nan),
    "zeroes the mask": lambda model: model.mask.zero_(),
    "index out of range": lambda model: model.order.fill_(-(2**62)),
}
conducts = st.sampled_from(list(CONDUCT))
counts = st.sampled_from([200, 200, 200, 1, 10**9, 10**12, 0, -5])
groups = st.sampled_from([SITES[:1], SITES[4:], SITES[1:3], SITES[:3], SITES[1:], SITES])


class Site:
    def __init__(self, name, connection):
        self.name, self.model = name, masked.Masked()
        self.client = fedserve.Client(connection, name, patience_seconds=20)
        self.round = None
        self.told = None
        """What it has been told of the open round, as the status that the record must give."""

    def submit(self, conduct="honest", count=200):
        masked.train(self.model, *masked.examples(SITES.index(self.name)))
        CONDUCT[conduct](self.model)
        try:
            return "accepted" if self.round.submit(count) else "late"
        except fedserve.UpdateRefused:
            return "refused"


class AnySequence(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.everything, self.serving = ExitStack(), ExitStack()
        self.folder = Path(self.everything.enter_context(tempfile.TemporaryDirectory()))
        self.everything.enter_context(self.serving)
        self.address = f"127.0.0.1:{free_port()}"
        self.connection = Connection(self.address)
        self.everything.callback(self.connection.close)
        self.sites = {name: Site(name, self.connection) for name in SITES}
        self.starts, self.task_is_broken = 0, False

    @initialize(
        rule=st.sampled_from(["guard", "ensemble", "median", "fedavg"]),
        optimizer=st.sampled_from(["sgd", "fedavgm", "fedadam"]),
    )
    def start(self, rule, optimizer):
        self.run = {"rule": rule, "optimizer": optimizer, "clients_per_round": len(SITES)}
        self.serve()
        self.open_round()

    def metric(self, outputs, targets):
        if self.task_is_broken:
            raise OSError("the validation share is gone")
        return masked.metric(outputs, targets)

    def serve(self):
        self.server = self.serving.enter_context(
            fedserve.Server(
                self.run,
                task=masked.make_task(metric=self.metric),
                roster=dict.fromkeys(SITES),
                stepped=True,
                device="cpu",
                listen=self.address,
                state_dir=self.folder / str(self.starts),
            )
        )

    def status(self):
        return self.server.app.host.runs["default"].snapshot()

    def open_round(self):
        self.server.open_round()
        self.honest, self.in_memory = set(), set()
        for site in self.sites.values():
            site.told, site.round = None, site.client.receive(site.model)

    def silent(self, group=SITES):
        return [self.sites[name] for name in group if self.sites[name].told is None]

    @rule(group=groups, conduct=conducts, count=counts)
    def submit(self, group, conduct, count):
        for site in self.silent(group):
            site.told = site.submit(conduct, count)
            valid = conduct != "nan" and 0 < count <= 10**9
            assert site.told == ("accepted" if valid else "refused")
            if valid:
                self.in_memory.add(site.name)
            if valid and conduct == "honest":
                self.honest.add(site.name)

    @rule(name=st.sampled_from(SITES))
    def decline(self, name):
        for site in self.silent([name]):
            site.round.decline(OSError("no scans today"))
            site.told = "declined"

    @rule(name=st.sampled_from(SITES), raises=st.booleans())
    def leave(self, name, raises):
        """Its process ends, and another takes its place in the next round."""
        site = self.sites[name]
        site.client.__exit__(None, KeyError("patient 4711") if raises else None, None)
        self.sites[name] = successor = Site(name, self.connection)
        successor.told = site.told or ("failed" if raises else "declined")

    @rule()
    def crash(self):
        """The files as they are at this instant are all that the next server gets."""
        shutil.copytree(self.folder / str(self.starts), self.folder / str(self.starts + 1))
        self.serving.close()
        self.starts += 1
        self.serve()
        self.in_memory.clear()

    def send_again(self):
        """As a client's loop does when a restarted server asks."""
        for site in self.sites.values():
            if site.told == "accepted" and site.round and site.name not in self.in_memory:
                assert site.round.answer().accepted
                self.in_memory.add(site.name)

    @precondition(lambda self: self.honest | {site.name for site in self.silent()} == set(SITES))
    @rule()
    def break_the_task_for_a_round(self):
        self.submit(SITES, "honest", 200)
        self.send_again()
        rounds, self.task_is_broken = len(self.server.history()), True
        with pytest.raises(TaskError, match="the fault is the task's"):
            self.server.close_round()
        self.task_is_broken = False
        assert len(self.server.history()) == rounds
        self.crash()

    @rule(group=groups, conduct=conducts, crash_after=st.booleans())
    def attack_and_complete_the_round(self, group, conduct, crash_after):
        self.submit(group, conduct, 200)
        self.submit(SITES, "honest", 200)
        self.strike_the_deadline(crash_after)

    @rule(crash_after=st.booleans())
    def strike_the_deadline(self, crash_after):
        self.close_round()
        if crash_after:
            self.crash()
        for site in self.silent():
            assert site.submit() == "late"
        for site in self.sites.values():  # its receipt was lost, so it asks again
            if site.told in ("accepted", "refused") and site.round:
                assert site.round.answer().accepted == (site.told == "accepted")
        self.open_round()

    def close_round(self):
        self.send_again()
        before = self.server.weights()
        record = self.server.close_round()
        after = self.server.weights()
        assert [(row.client_id, row.status) for row in record.clients] == [
            (name, self.sites[name].told or "missing") for name in SITES
        ], "the record is not what the sites were told"
        moved = any((before[name] != after[name]).any() for name in before)
        assert moved == (record.status == "committed")
        if self.run["rule"] != "guard" and len(self.honest) >= self.status().min_clients:
            assert moved, f"enough honest sites, but {record.reason}"
        if self.run["rule"] in ("guard", "ensemble"):
            old_integers = {**after, "mask": before["mask"], "order": before["order"]}
            assert masked.score_of(after) >= masked.score_of(old_integers) - 1e-6, "integers harm"
        return record

    @invariant()
    def the_score_on_record_is_the_committed_models(self):
        if committed := [r for r in self.server.history() if r.status == "committed"]:
            true = masked.score_of(self.server.weights())
            assert committed[-1].validation_score == pytest.approx(true, rel=1e-4), "wrong score"

    @invariant()
    def the_run_goes_on_and_awaits_just_those_who_owe_an_answer(self):
        status = self.status()
        assert status.state == "running"
        lost = {name for name, site in self.sites.items() if site.told == "accepted" and site.round}
        owing = {site.name for site in self.silent()} | (lost - self.in_memory)
        assert set(status.open_round.awaited) == owing, "the round awaits the wrong sites"

    def finish(self):
        """Whatever came before, honest sites can end the run, and then hold its final model."""
        self.close_round()
        self.run["rounds"] = self.status().committed + 1
        self.crash()
        for _ in range(MOST_ROUNDS_TO_RECOVER):
            self.open_round()
            self.submit(SITES, "honest", 200)
            if self.close_round().status == "committed":
                break
        assert self.status().state == "finished", "the run is halted"
        final = self.server.weights()
        for site in self.sites.values():
            assert site.client.receive(site.model) is None
            held = site.model.state_dict()
            assert all((held[name].numpy() == final[name]).all() for name in final)

    def teardown(self):
        with self.everything:
            if sys.exception() is None:  # not after a failed step
                self.finish()
