"""Uploads that are cut, repeated, late, slow, stalled or too many."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import fedserve
from fedserve.wire import federation_pb2 as pb
from fedserve.wire.chunks import frame
from fedserve.wire.options import CLIENT_OPTIONS, SERVER_OPTIONS
from tests.server.harness import federation, small_model, wait_for
from tests.server.proxy import relay


def status_of(call, *arguments):
    with pytest.raises(grpc.RpcError) as error:
        call(*arguments)
    return error.value.code().name


@contextmanager
def half_sent(f, round_, value, sender=0):
    """An upload that pauses halfway. Yields a function that sends the rest, for the receipt."""
    header, parts = round_.encode(1, np.full_like(round_.update(), value))
    header.sender = sender
    first, *rest = frame(parts, min(len(parts[0]) // 2, 1 << 20))
    go_on, traffic = threading.Event(), f.server.app.host.runs["default"].traffic
    before = traffic.uploaded_bytes

    def chunks():
        yield first
        go_on.wait(60)
        yield from rest

    with ThreadPoolExecutor(1) as pool:
        upload = pool.submit(f.connection.upload, header, chunks())
        wait_for(lambda: traffic.uploaded_bytes > before)
        try:
            yield lambda resume=True: (resume and go_on.set(), upload.result(30))[1]
        finally:
            go_on.set()


@pytest.mark.parametrize("fault", ["cut", "corrupt"])
def test_a_damaged_upload_is_not_used_and_a_retry_succeeds(fault):
    with federation(2, rule="fedavg", min_clients=1) as f:
        retried, lost = f.open()
        for round_ in (retried, lost):
            header, parts = round_.encode(1, np.full(36, 100))
            payload = parts[0][:72] if fault == "cut" else memoryview(bytes(144))
            assert status_of(f.connection.upload, header, frame([payload])) == "DATA_LOSS"
        assert retried.submit(1, np.ones(36))
        assert [row.status for row in f.server.close_round().clients] == ["accepted", "missing"]
        assert (f.server.weights()["weight"] == 1).all()


def test_an_upload_longer_than_its_header_says_is_refused():
    with federation(1) as f:
        header, parts = f.open()[0].encode(1)
        assert "longer" in f.connection.upload(header, frame(parts * 2)).reason


def test_an_update_sent_again_counts_once_even_after_its_round():
    with federation(2, rule="fedavg") as f:
        first, second = f.open()
        header, parts = first.encode(1, np.ones(36))
        other, other_parts = first.encode(1, np.full(36, 50))
        assert all(f.connection.upload(header, frame(parts)).accepted for _ in range(3))
        assert f.connection.upload(other, frame(other_parts)).code == "duplicate"
        second.submit(1, np.full(36, 3))
        f.server.close_round()
        f.server.open_round()
        assert f.connection.upload(header, frame(parts)).accepted
        assert f.server.close_round().status == "abandoned"
        assert (f.server.weights()["weight"] == 2).all()


def test_an_upload_that_spans_two_rounds_never_writes_into_the_next():
    with federation(2, rule="fedavg", min_clients=1) as f:
        slow, quick = f.open()
        with half_sent(f, slow, 1000) as finish:
            quick.submit(1, np.ones(36))
            f.server.close_round()
            for round_ in f.open():
                round_.submit(1, np.ones(36))
            assert finish().code == "late"
        f.server.close_round()
        assert (f.server.weights()["weight"] == 2).all()


def test_with_staleness_an_upload_that_spans_two_rounds_joins_the_second():
    with federation(2, rule="fedavg", min_clients=1, max_staleness=1) as f:
        slow, quick = f.open()
        with half_sent(f, slow, 9) as finish:
            quick.submit(1, np.ones(36))
            assert f.server.close_round().clients[0].status == "pending"
            assert f.server.open_round().selected == ["site-1"]
            f.clients[1].receive(f.models[1]).submit(1, np.ones(36))
            assert finish().accepted
        assert [row.staleness for row in f.server.close_round().clients] == [1, 0]
        assert (f.server.weights()["weight"] == 1 + 5).all()


def test_a_late_update_is_logged_and_not_raised(caplog):
    with federation(1) as f:
        (round_,) = f.open()
        f.server.close_round()
        assert round_.submit(1) is False
        assert "too late" in caplog.text


def test_a_retry_takes_over_from_a_half_dead_upload():
    with federation(1) as f:
        (round_,) = f.open()
        with half_sent(f, round_, 1000, f.clients[0].session._sender) as finish:
            round_.submit(1, np.ones(36))
            assert not finish().accepted
        f.server.close_round()
        assert (f.server.weights()["weight"] == 1).all()


def test_a_stalled_upload_times_out_and_may_be_retried():
    with federation(1, settings={"limits": {"stall_seconds": 1}}) as f:
        (round_,) = f.open()
        with half_sent(f, round_, 1000) as finish:
            assert status_of(finish, False) == "DEADLINE_EXCEEDED"
        assert round_.submit(1)


def megabytes(count):
    return lambda: {"w": np.zeros(count << 18, np.float32)}


def test_a_slow_link_may_take_longer_than_the_stall_limit():
    with (
        federation(1, megabytes(12), settings={"limits": {"stall_seconds": 2}}) as f,
        relay(f.server.address, bytes_per_second=4e6) as (address, _),
        fedserve.Client(address, "site-0", patience_seconds=0) as client,
    ):
        f.server.open_round()
        round_, started = client.receive(f.models[0]), time.monotonic()
        assert round_.submit(1)
        assert time.monotonic() - started > 2


def test_a_client_reconnects_after_a_proxy_drops_its_idle_connection():
    with (
        federation(1) as f,
        relay(f.server.address, idle_seconds=0.5) as (address, connections),
        fedserve.Client(address, "site-0") as client,
    ):
        f.server.open_round()
        round_ = client.receive(small_model())
        time.sleep(1.5)
        assert round_.submit(1, np.ones(36))
        assert len(connections) > 1
        assert f.server.close_round().status == "committed"


def test_the_server_allows_the_pings_that_the_client_sends():
    client, server = dict(CLIENT_OPTIONS), dict(SERVER_OPTIONS)
    allowed = server["grpc.http2.min_ping_interval_without_data_ms"]
    assert client["grpc.keepalive_time_ms"] >= 2 * allowed
    assert server["grpc.keepalive_permit_without_calls"]


@pytest.mark.heavy
def test_long_silent_training_keeps_its_connection(capfd):
    with (
        federation(1) as f,
        relay(f.server.address, idle_seconds=200) as (address, connections),
        fedserve.Client(address, "site-0", patience_seconds=0) as client,
    ):
        f.server.open_round()
        round_ = client.receive(small_model())
        time.sleep(70)  # past two keepalive periods
        assert round_.submit(1)
        assert len(connections) == 1
        assert "too_many_pings" not in capfd.readouterr().err


def test_past_the_byte_budget_uploads_are_told_when_to_retry_and_polls_still_answer(monkeypatch):
    monkeypatch.setattr("fedserve.server.rpc.budget._SLOW_SECONDS", 1000)  # so a paused one counts
    with federation(2, megabytes(2), settings={"limits": {"in_flight_mb": 3}}) as f:
        first, second = f.open()
        header, parts = second.encode(1)
        with half_sent(f, first, 1) as finish, grpc.insecure_channel(f.server.address) as channel:
            with pytest.raises(grpc.RpcError) as error:
                f.connection.upload(header, frame(parts))
            assert error.value.code().name == "RESOURCE_EXHAUSTED"
            assert int(dict(error.value.trailing_metadata())["retry-after-ms"]) > 0
            assert f.connection.poll(header.caller).assignment.round == 1
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert health.status == health.SERVING
            assert finish().accepted
        assert second.submit(1)


def test_past_the_client_limit_newcomers_are_told_when_to_retry():
    with federation(2, settings={"limits": {"max_clients": 2}}) as f:
        f.open()
        with pytest.raises(grpc.RpcError, match="limit of 2 clients; retry in"):
            f.connection.poll(pb.Caller(client_id="newcomer"))


def test_oversized_ids_messages_and_metadata_are_refused():
    with federation(1) as f, grpc.insecure_channel(f.server.address) as channel:
        assert status_of(f.connection.poll, pb.Caller(client_id="x" * 129)) == "INVALID_ARGUMENT"
        poll = channel.unary_unary("/fedserve.v1.Federation/Poll")
        assert status_of(poll, bytes(3 << 20)) == "RESOURCE_EXHAUSTED"
        assert status_of(poll, b"", 30, [("padding", "x" * 20_000)]) == "RESOURCE_EXHAUSTED"
        assert f.play([1]).status == "committed"


def test_only_a_selected_client_can_download():
    with federation(1) as f:
        model_hash = f.open()[0].assignment.model_hash
        bystander = pb.Caller(client_id="bystander")
        assert (
            status_of(
                list, f.connection.download(pb.DownloadRequest(caller=bystander, hash=model_hash))
            )
            == "FAILED_PRECONDITION"
        )
