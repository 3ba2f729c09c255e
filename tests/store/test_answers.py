"""What a site has said, and what it has been told, survive a crash."""

import fcntl
import shutil
import sys
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

import fedserve
from fedserve import files
from tests.ops.harness import submit
from tests.server.harness import federation, free_port, small_model


class Crashing:
    """Five sites, whose clients outlive the server."""

    def __init__(self, folder, stack):
        self._state, self._address = folder / "state", f"127.0.0.1:{free_port()}"
        self._serving = stack.enter_context(ExitStack())
        self._serve()
        self.clients = [
            stack.enter_context(fedserve.Client(self._address, f"site-{index}"))
            for index in range(5)
        ]
        self.server.open_round()
        self.rounds = [client.receive(small_model()) for client in self.clients]

    def _serve(self):
        settings = {"state_dir": self._state, "listen": self._address}
        sites = federation(5, settings=settings, rule="fedavg", min_clients=1)
        self.server = self._serving.enter_context(sites).server

    def crash(self):
        self._state = shutil.copytree(self._state, self._state.with_name(f"{self._state.name}+"))
        self._serving.close()
        self._serve()

    def awaited(self):
        return self.server.app.host.runs["default"].snapshot().open_round.awaited


@contextmanager
def crashing(folder):
    with ExitStack() as stack:
        yield Crashing(folder, stack)


def test_a_restart_waits_for_nobody_who_has_answered_and_gives_no_second_try(tmp_path):
    with crashing(tmp_path) as run:
        run.clients[0].close()
        with pytest.raises(fedserve.UpdateRefused):
            submit(run.rounds[1], np.nan)
        run.rounds[2].decline(OSError("no scans today"))
        assert submit(run.rounds[3], 3)
        run.clients[3].close()
        run.crash()
        assert run.awaited() == ["site-4"]
        run.rounds[1].answer = None  # as a new process would
        assert not run.rounds[1].submit(1, np.full(36, 1000))
        assert submit(run.rounds[4], 5)
        record = run.server.close_round()
        assert (run.server.weights()["bias"] == 4).all()
    statuses = ["declined", "refused", "declined", "accepted", "accepted"]
    assert [row.status for row in record.clients] == statuses
    assert record.clients[2].reason == "OSError: no scans today"


def test_a_site_that_leaves_after_a_restart_sends_its_update_again_first(tmp_path):
    with crashing(tmp_path) as run:
        assert submit(run.rounds[0], 3)
        run.crash()
        run.clients[0].close()
        run.crash()
        assert run.server.close_round().clients[0].status == "accepted"
        assert (run.server.weights()["bias"] == 3).all()


def test_an_update_whose_receipt_a_crash_took_is_reported_as_counted(tmp_path):
    with crashing(tmp_path) as run:
        header, parts = run.rounds[0].encode(1, np.ones(36))
        run.clients[0].session.upload(header, parts)  # its receipt never reaches `submit`
        run.server.close_round()
        run.crash()
        assert submit(run.rounds[0], 1) is True
        assert submit(run.rounds[1], 1) is False
        assert (run.server.weights()["bias"] == 1).all()


def test_on_macos_a_sync_reaches_the_drive(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda _, command: calls.append(command))
    files.sync(tmp_path)
    assert calls == [51]
