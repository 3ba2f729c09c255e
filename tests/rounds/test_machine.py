import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedserve.config import RunConfig
from fedserve.errors import UpdateRefused
from fedserve.rounds.assignments import Policy, Receipt, Update
from fedserve.rounds.machine import RoundMachine
from fedserve.rounds.sampling import sample


def machine(present="abc", **policy):
    defaults = {"clients_per_round": 3, "quorum": 2, "deadline_seconds": 100}
    policy = defaults | policy
    slots = RunConfig(**{key: policy[key] for key in policy.keys() - {"quorum"}}).rows_held
    made = RoundMachine(Policy(**policy, start_wait_seconds=5, idle_seconds=30, slots=slots))
    for client in present:
        made.presence.seen(client, 0)
    return made


def deliver(m, client, number=None):
    m.check_due(client, number or m.number, m.work_for(client).model_hash)
    lease = m.begin_upload(client)
    m.accept(lease, Update(examples=1, checksum=7))
    return lease


def statuses(closed):
    return {record.client_id: record.status for record in closed.absent}


def test_opens_at_once_when_full_and_after_a_wait_with_a_quorum():
    assert machine("abc").ready_to_open(0)
    assert not machine("a").ready_to_open(20)
    short = machine("ab")
    assert [short.ready_to_open(now) for now in (0, 4.9, 5)] == [False, False, True]


def test_the_wait_is_not_repeated_while_turnout_holds():
    m = machine("ab")
    m.open(5, 0, "m0", {})
    deliver(m, "a"), deliver(m, "b")
    m.settle(m.close(6))
    assert m.ready_to_open(6)


def test_clients_that_stop_polling_expire():
    m = machine("abc")
    m.presence.seen("a", 25)
    assert not m.ready_to_open(31)
    assert list(m.presence) == ["a"]


def test_a_quorum_alone_does_not_close_a_round():
    m = machine()
    m.open(0, 0, "m0", {})
    deliver(m, "c"), deliver(m, "a")
    assert m.awaited() == ["b"]
    assert not m.ready_to_close(99)
    assert m.ready_to_close(100)
    closed = m.close(100)
    assert [entry.client_id for entry in closed.entries] == ["a", "c"]
    assert statuses(closed) == {"b": "missing"}
    assert "b" not in m.presence


def test_declines_and_refusals_close_the_round():
    m = machine()
    m.open(0, 0, "m0", {})
    deliver(m, "a")
    assert m.drop("b", 1, "declined", "busy") and m.drop("c", 1, "refused", "NaN")
    assert not m.drop("a", 1, "declined", "too late to take it back")
    assert m.ready_to_close(1)
    assert statuses(m.close(1)) == {"b": "declined", "c": "refused"}


@pytest.mark.parametrize(
    ("client", "number", "model", "code"),
    [
        ("z", 1, "m0", "late"),
        ("b", 2, "m0", "late"),
        ("b", 1, "x", "late"),
        ("a", 1, "m0", "duplicate"),
    ],
)
def test_uploads_that_are_not_due(client, number, model, code):
    m = machine()
    m.open(0, 0, "m0", {})
    deliver(m, "a")
    with pytest.raises(UpdateRefused) as refusal:
        m.check_due(client, number, model)
    assert refusal.value.code == code


def test_a_newer_upload_takes_over_and_the_older_cannot_free_its_row():
    m = machine()
    m.open(0, 0, "m0", {})
    old, new = m.begin_upload("a"), m.begin_upload("a")
    m.suspend_upload(old)
    assert (old.valid, new.valid) == (False, True)
    assert m.begin_upload("b").slot != new.slot


@pytest.mark.parametrize(("delay", "joins"), [(1, True), (2, True), (3, False)])
def test_staleness_is_bounded(delay, joins):
    m = machine(max_staleness=2)
    m.open(0, 0, "m0", {})
    m.work_for("c").working = True
    for version in range(1, delay + 1):
        deliver(m, "a"), deliver(m, "b")
        m.settle(m.close(0))
        assert m.open(0, version, f"m{version}", {}) == ["a", "b"]
    assert (m.work_for("c") is not None) == joins
    if joins:
        deliver(m, "c", number=1)
        assert m.close(0).entries[0].staleness == delay


def test_saved_progress_restores_the_open_round_and_its_answers():
    m = machine("abcdefg", clients_per_round=4)
    accepted, declined, refused, silent = m.open(0, 0, "m0", {})
    deliver(m, accepted)
    m.drop(declined, 1, "declined", "busy")
    m.refuse(refused, receipt := Receipt(1, 99, "values", "NaN"))
    restored = machine("", clients_per_round=4)
    restored.restore(json.loads(json.dumps(m.progress())), {}, 50, 0, "m0")
    assert (restored.number, restored.awaited()) == (1, [accepted, silent])
    assert restored.seconds_left(50) == 100
    assert restored.earlier_receipt(refused, 1, 99) == receipt
    assert restored.earlier_receipt(refused, 1, 98) is None
    outcomes = statuses(restored.close(51))
    assert (outcomes[declined], outcomes[refused]) == ("declined", "refused")


@pytest.mark.parametrize("buffer_size", [4, None])
@pytest.mark.parametrize("quorum", [3, 4])
def test_a_site_that_dies_holds_up_one_round_at_most(buffer_size, quorum):
    m = machine(
        "abcd", clients_per_round=4, quorum=quorum, max_staleness=10, buffer_size=buffer_size
    )
    waits, opened = [], None
    for now in range(1500):
        for client in "abc":
            m.presence.seen(client, now)
        if m.ready_to_open(now):
            m.open(opened := now, m.number, "m", {})
        if held := m.work_for("d"):
            held.working = True
        for client in filter(m.work_for, "abc"):
            deliver(m, client)
        if m.ready_to_close(now):
            m.settle(m.close(now))
            waits.append(now - opened)
    assert waits[0] == 100 and not any(waits[1:])
    assert len(waits) > 20 if quorum == 3 else len(waits) == 1  # without a quorum, none opens


def test_overdue_sites_give_their_places_in_the_buffer_to_idle_ones():
    m = machine("ab", clients_per_round=2, quorum=1, buffer_size=2, max_staleness=10)
    for client in m.open(0, 0, "m", {}):
        m.work_for(client).working = True
    m.settle(m.close(100))
    m.presence.seen("c", 100)
    assert m.open(100, 0, "m", {}) == ["c"]
    assert m.awaited() == ["b", "c"]


def test_looking_at_the_machine_changes_nothing():
    m = machine("abc")
    assert (m.connected(20), m.connected(31), list(m.presence)) == (3, 0, list("abc"))


ACTIONS = ["begin", "accept", "abort", "decline", "expel", "close", "advance", "advance"]


@pytest.mark.parametrize(
    "policy", [{}, {"max_staleness": 2}, {"max_staleness": 3, "buffer_size": 2}], ids=str
)
@given(random=st.randoms(use_true_random=True))
def test_no_row_is_shared_and_no_update_counts_twice(policy, random):
    m, leases, closed, counted, owner = machine("", **policy), [], None, Counter(), {}
    for _ in range(600):
        action, client = random.choice(ACTIONS), random.choice("abcdefgh")
        m.presence.seen(client, 0)
        held, lease = m.work_for(client), random.choice(leases[-4:]) if leases else None
        if action == "begin" and held:
            leases.append(m.begin_upload(client))
            owner[leases[-1].slot] = leases[-1].assignment
        elif action == "accept" and lease and lease.valid:
            m.accept(lease, Update(examples=1, checksum=id(lease.assignment)))
        elif action == "abort" and lease:
            m.suspend_upload(lease)
        elif action == "decline" and held and random.random() < 0.3:
            m.drop(client, held.round, "declined", "")
        elif action == "expel" and random.random() < 0.1:
            m.expel(client, "")
        elif m.ready_to_close(0) or (action == "close" and m.phase == "open" and client == "a"):
            closed = m.close(0)
        elif action == "advance" and m.phase == "closed":
            for entry in closed.entries:
                assert entry.update.checksum == id(owner[entry.slot])
                counted[owner[entry.slot]] += 1
            m.settle(closed)
        elif action == "advance":
            m.open(0, m.number, "m", {}) if m.phase == "waiting" else m.top_up(0, {})
    assert set(counted.values()) <= {1}
    assert m.number > 1


def test_sampling_depends_on_seed_and_round_but_not_on_arrival():
    clients = [f"c{index}" for index in range(100)]
    drawn = sample(clients, 10, 0, 1, {})
    assert len(set(drawn)) == 10
    assert drawn == sample(reversed(clients), 10, 0, 1, {})
    assert drawn != sample(clients, 10, 1, 1, {}) and drawn != sample(clients, 10, 0, 2, {})


def test_sampling_follows_weights_without_starving_anyone():
    drawn = Counter(sample("abc", 1, 0, number, {"a": 0.1})[0] for number in range(4200))
    assert drawn["a"] == pytest.approx(200, abs=50)
    assert drawn["b"] == pytest.approx(2000, abs=130)


def test_a_backlog_in_the_buffer_stops_new_work_and_respects_the_staleness_bound():
    m = machine("abcdefghijklmnop", clients_per_round=8, buffer_size=2, max_staleness=2)
    for client in m.open(0, 0, "m", {}):
        deliver(m, client)
    used = []
    for version in range(1, 5):
        m.settle(closed := m.close(0))
        used += [entry.staleness for entry in closed.entries]
        assert version == 4 or m.open(0, version, "m", {}) == []
    assert used == [0, 0, 1, 1, 2, 2]
