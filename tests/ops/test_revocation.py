import queue
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import fedserve
from fedserve.access.members import register_path
from fedserve.client.connection import Connection
from fedserve.server.rpc.authentication import MAX_CALLS_PER_CREDENTIAL
from fedserve.wire import federation_pb2 as pb
from fedserve.wire.chunks import frame
from fedserve.wire.credentials import Credentials
from fedserve.wire.options import SERVICE
from tests.ops.harness import cli, consortium, submit
from tests.server.harness import names, small_model, wait_for


def connection_of(group, site):
    return Connection(group.server.address, Credentials.load(group.folder / f"{site}.json"))


def test_an_update_accepted_in_the_open_round_is_discarded(tmp_path):
    with consortium(tmp_path) as group:
        rounds = group.open([group.client(name) for name in names(3)])
        for round_, value in zip(rounds, [1, 3, 1000], strict=True):
            assert submit(round_, value)
        cli("revoke", "site-2", "--state", group.state_dir)
        record = group.server.close_round()
        assert (group.server.weights()["bias"] == 2).all()
    assert (record.clients[2].status, record.clients[2].reason) == (
        "refused",
        "its access was revoked",
    )


def test_an_open_poll_is_cut_and_the_site_is_told_why(tmp_path):
    with consortium(tmp_path, stepped=False) as group, ThreadPoolExecutor(1) as pool:
        poll = pool.submit(connection_of(group, "site-0").poll, pb.Caller())
        wait_for(lambda: group.run_status()["connected"] == 1)
        group.operator.revoke("site-0")
        assert poll.exception().code() == grpc.StatusCode.UNAUTHENTICATED
        assert group.run_status()["connected"] == 0
        with pytest.raises(fedserve.ConnectionFailed, match="site-0's credentials are revoked"):
            group.client("site-0").receive(small_model())


def test_an_upload_under_way_is_cut(tmp_path):
    with consortium(tmp_path, count=1) as group, ThreadPoolExecutor(1) as pool:
        (round_,) = group.open([group.client("site-0")])
        header, parts = round_.encode(1)
        chunks, traffic = queue.Queue(), group.server.app.host.runs["default"].traffic
        chunks.put(next(iter(frame([parts[0][:16]]))))
        upload = pool.submit(connection_of(group, "site-0").upload, header, iter(chunks.get, None))
        wait_for(lambda: traffic.uploaded_bytes)
        group.operator.revoke("site-0")
        try:
            assert upload.exception(30).code() == grpc.StatusCode.UNAUTHENTICATED
        finally:
            chunks.put(None)
        assert group.run_status()["connected"] == 0
        assert group.server.close_round().status == "abandoned"


def test_a_download_under_way_is_cut(tmp_path):
    model = {"weight": np.zeros(10 << 20, np.float32)}
    with consortium(tmp_path, count=1, task=fedserve.Task(model)) as group:
        group.server.open_round()
        connection = connection_of(group, "site-0")
        request = pb.DownloadRequest(hash=connection.poll(pb.Caller()).assignment.model_hash)
        download = connection.channel.grpc.unary_stream(f"/{SERVICE}/Download")
        chunks = download(request.SerializeToString(), metadata=connection.channel.metadata)
        received = len(next(chunks))
        group.operator.revoke("site-0")
        with pytest.raises(grpc.RpcError) as caught:
            for chunk in chunks:
                received += len(chunk)
        assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
        assert received < model["weight"].nbytes / 2


def test_the_first_enrolment_shuts_out_callers_without_a_token(tmp_path):
    with consortium(tmp_path, tls=False, enrolled=False) as group, ThreadPoolExecutor(1) as pool:
        clients = [fedserve.Client(group.server.address, name) for name in names(3)]
        for round_ in group.open(clients):
            assert submit(round_)
        waiting = pool.submit(clients[0].receive, small_model())
        cli("enrol", "site-0", "--state", group.state_dir, "--out", tmp_path)
        assert "only enrolled sites" in str(waiting.exception(30))
        assert {client.status for client in group.server.close_round().clients} == {"refused"}

        cli("revoke", "site-0", "--state", group.state_dir)
        with pytest.raises(fedserve.ConnectionFailed, match="only enrolled sites"):
            clients[1].receive(small_model())


def test_a_site_revoked_while_the_server_is_down_is_not_awaited(tmp_path):
    with consortium(tmp_path) as group:
        group.server.open_round()
    cli("revoke", "site-1", "--state", tmp_path / "state")
    with consortium(tmp_path, enrolled=False) as group:
        wait_for(lambda: group.run_status()["open_round"]["awaited"] == ["site-0", "site-2"])


def test_enrolling_again_gives_a_new_token_and_the_old_one_stays_dead(tmp_path):
    with consortium(tmp_path) as group:
        old = group.client("site-0")
        group.operator.revoke("site-0")
        group.enrol("site-0")
        with pytest.raises(fedserve.ConnectionFailed, match="does not know these credentials"):
            old.receive(small_model())
        assert submit(group.open([group.client("site-0")])[0])


def test_amending_moves_a_site_between_runs_with_the_same_file(tmp_path):
    with consortium(tmp_path, count=1) as group:
        client = group.client("site-0")
        assert submit(group.open([client])[0])
        cli("amend", "site-0", "--run", "other", "--state", group.state_dir)
        assert group.server.close_round().status == "abandoned"
        with pytest.raises(fedserve.ConnectionFailed, match="not enrolled in run 'default'"):
            client.receive(small_model())
        cli("amend", "site-0", "--all-runs", "--examples", 7, "--state", group.state_dir)
        assert submit(group.open([client])[0], examples=10**6)
        (used,) = group.server.close_round().clients
        assert (used.reported_examples, used.examples) == (10**6, 7)


def test_a_damaged_register_lets_nobody_in_until_it_is_restored(tmp_path):
    with consortium(tmp_path, tls=False) as group:
        path = register_path(group.state_dir)
        whole = path.read_bytes()
        path.write_bytes(whole[:50])
        for connection in (Connection(group.server.address), connection_of(group, "site-0")):
            with pytest.raises(grpc.RpcError, match="cannot read its enrolled sites"):
                connection.describe(pb.Caller(client_id="site-0"))
        path.write_bytes(whole)
        assert connection.describe(pb.Caller()).caller.client_id == "site-0"


def test_one_credential_cannot_hold_calls_open_without_bound(tmp_path):
    with consortium(tmp_path) as group:
        channel, silence = connection_of(group, "site-0").channel, queue.Queue()
        upload = channel.grpc.stream_unary(f"/{SERVICE}/Upload")
        calls = [
            upload.future(iter(silence.get, None), metadata=channel.metadata)
            for _ in range(MAX_CALLS_PER_CREDENTIAL + 3)
        ]
        try:
            wait_for(lambda: sum(call.done() for call in calls) == 3)
            ended = {call.code() for call in calls if call.done()}
            assert ended == {grpc.StatusCode.RESOURCE_EXHAUSTED}
            assert connection_of(group, "site-1").describe(pb.Caller()).caller.client_id == "site-1"
        finally:
            for _ in calls:
                silence.put(None)
