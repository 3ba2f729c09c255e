import pytest

from fedserve.runs.errors import Busy
from fedserve.server.rpc import budget


def test_a_transfer_counts_only_while_it_is_the_server_that_lags(monkeypatch):
    now, limit = [100.0], budget.TransferBudget(10)
    monkeypatch.setattr(budget, "time", type("Clock", (), {"monotonic": lambda: now[0]}))

    def has_room():
        try:
            with limit.reserve("run", "other", 6):
                return True
        except Busy as refusal:
            assert refusal.retry_ms > 0
            return False

    with limit.reserve("run", "site", 6) as share:
        for seconds in (0.001, 1, 1, 0.001):
            with share:
                now[0] += seconds
                assert has_room() or seconds < 1
            now[0] += 1
            assert has_room() == (seconds == 1)
    assert has_room()


def test_one_client_cannot_open_transfers_without_end():
    limit = budget.TransferBudget(10)
    with limit.reserve("run", "site", 1), limit.reserve("run", "site", 1):
        with pytest.raises(Busy, match="2 transfers open"), limit.reserve("run", "site", 1):
            pass
        with limit.reserve("other", "site", 1):
            pass
