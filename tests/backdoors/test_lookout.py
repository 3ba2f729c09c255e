"""A backdoor that no search is sure of is found by the updates that teach it."""

import pytest

from fedserve.rules.guard.backdoors import watch
from tests.backdoors.garments import ATTACKERS, TARGET, play, rates, served


@pytest.fixture(autouse=True)
def no_search_is_sure(monkeypatch):
    monkeypatch.setattr(watch, "GLANCE", watch.GLANCE._replace(bound=0))


@pytest.mark.heavy
def test_the_updates_settle_it():
    with served() as group:
        records = [play(group, attackers=() if number < 12 else ATTACKERS) for number in range(36)]
        assert rates(group.server.weights())[1] < 0.15
    events = [backdoor for record in records for backdoor in record.backdoors]
    assert {backdoor.target for backdoor in events} == {TARGET} and events[0].found_in > 12
    assert {site for backdoor in events for site in backdoor.blamed} == set(ATTACKERS)
