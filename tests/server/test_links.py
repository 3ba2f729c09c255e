"""Links that break, crawl or are shared by two processes with one id."""

import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import fedserve
from fedserve.client import progress
from fedserve.errors import UpdateRefused
from tests.server.harness import federation, wait_for
from tests.server.proxy import relay
from tests.server.test_transfers import half_sent, megabytes


def traffic_of(f):
    return f.server.app.host.runs["default"].traffic


@pytest.mark.parametrize(
    "transfer", [pytest.param("float32", marks=pytest.mark.heavy), "bfloat16", "int4"]
)
def test_transfers_resume_on_a_link_that_never_lasts_for_a_whole_one(transfer):
    update, hashes = np.random.default_rng(0).standard_normal(4 << 20), []
    for limit in (1.3e6, np.inf):
        with (
            federation(1, megabytes(16), transfer=transfer) as f,
            relay(f.server.address, cuts_after=limit) as (address, connections),
            fedserve.Client(address, "site-0", patience_seconds=20) as client,
        ):
            for _ in range(2):
                f.server.open_round()
                round_ = client.receive(f.models[0])
                assert (f.models[0]["w"] == f.server.weights()["w"]).all()
                nbytes = round_.encode(1, update)[0].payload_bytes
                assert round_.submit(1, update)
                record = f.server.close_round()
            assert traffic_of(f).uploaded_bytes == 2 * nbytes
            assert (len(connections) > 12) == (limit < np.inf)
            hashes.append(record.model_hash)
    assert hashes[0] == hashes[1]


def test_a_short_payload_that_is_cut_as_one_message_goes_on_in_chunks(monkeypatch):
    monkeypatch.setattr("fedserve.client.connection._NEAR_SECONDS", 1000)
    with (
        federation(1, megabytes(2)) as f,
        relay(f.server.address, cuts_after=1.3e6) as (address, _),
        fedserve.Client(address, "site-0", patience_seconds=20) as client,
    ):
        f.server.open_round()
        assert client.receive(f.models[0]).submit(1)


def test_an_upload_that_was_damaged_before_its_cut_starts_again():
    with federation(1, megabytes(2)) as f:
        header, parts = f.open()[0].encode(1, np.ones(2 << 18))
        with pytest.raises(Exception, match="ended after"):
            f.connection.upload(header, [b"\x0a\x04\x01\x02\x03\x04"])
        header.resume = True
        with pytest.raises(Exception, match="does not match its checksum"):
            f.connection.send(header, parts, progress.Progress("", 0))
        assert f.connection.send(header, parts, progress.Progress("", 0)).accepted
        f.server.close_round()
        assert (f.server.weights()["w"] == 1).all()


def test_a_link_too_slow_for_one_chunk_within_the_stall_limit_gets_smaller_ones():
    with (
        federation(
            1, lambda: {"w": np.zeros(1 << 17, "f4")}, settings={"limits": {"stall_seconds": 0.5}}
        ) as f,
        relay(f.server.address, bytes_per_second=4e5) as (address, _),
        fedserve.Client(address, "site-0", patience_seconds=20) as client,
    ):
        f.server.open_round()
        assert client.receive(f.models[0]).submit(1)


def test_slow_uploads_do_not_use_up_the_byte_budget():
    with federation(4, megabytes(2), settings={"limits": {"in_flight_mb": 3}}) as f:
        *slow, fast = f.open()
        with ExitStack() as stack:
            finishes = []
            for round_ in slow:
                finishes.append(stack.enter_context(half_sent(f, round_, 1)))
                time.sleep(0.15)
            header, parts = fast.encode(1)
            assert f.connection.send(header, parts, progress.Progress("", 0)).accepted
            assert all(finish().accepted for finish in finishes)


def test_of_two_processes_with_one_id_the_first_wins_and_the_operator_is_told():
    def site(value):
        with fedserve.Client(address, "site-0", patience_seconds=60) as client:
            round_ = client.receive(megabytes(4)())
            both_trained.wait(60)
            wait_for(lambda: value == 1 or traffic_of(f).uploaded_bytes)
            return round_.submit(1, np.full(1 << 20, value))

    both_trained = threading.Barrier(2)
    with (
        federation(1, megabytes(4)) as f,
        relay(f.server.address, bytes_per_second=4e6) as (address, _),
        ThreadPoolExecutor() as pool,
    ):
        f.server.open_round()
        first, second = pool.submit(site, 1), pool.submit(site, 2)
        assert first.result(60)
        with pytest.raises(UpdateRefused, match="already sent"):
            second.result(60)
        assert traffic_of(f).uploaded_bytes == 4 << 20
        assert "two processes sent updates as site-0" in f.server.close_round().alert
        assert (f.server.weights()["w"] == 1).all()


def test_a_round_that_the_caller_kept_cannot_spoil_the_next():
    with federation(1) as f:
        (stale,) = f.open()
        f.server.close_round()
        (current,) = f.open()
        f.models[0]["weight"] += 1
        assert stale.submit(1) is False
        assert current.submit(1)
        f.server.close_round()
        assert (f.server.weights()["weight"] == 1).all()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_transfers_show_progress_only_on_a_terminal(monkeypatch, is_terminal):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr(progress, "_FIRST_SHOWN_SECONDS", 0)
    with federation(1, megabytes(8)) as f:
        f.play([1])
    lines = screen.getvalue().split("\r\x1b[K")
    assert lines[-1] == ""
    for what in ("downloading", "uploading"):
        assert any(line.startswith(what) and "of 8.4 MB" in line for line in lines) == is_terminal


@pytest.mark.heavy
def test_a_steady_crawl_keeps_its_connection():
    """Long enough for a keepalive ping to wait behind the upload for over a minute."""
    with (
        federation(1, lambda: {"w": np.zeros(530_000, "f4")}) as f,
        relay(f.server.address, bytes_per_second=(2e4, None)) as (address, connections),
        fedserve.Client(address, "site-0", patience_seconds=0) as client,
    ):
        f.server.open_round()
        assert client.receive(f.models[0]).submit(1)
        assert len(connections) == 1
