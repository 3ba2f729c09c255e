import pytest
from grpc._cython.cygrpc import ExecuteBatchError

from fedserve.server.rpc import calls
from fedserve.wire import federation_pb2 as pb
from fedserve.wire.options import SERVICE
from tests.server.harness import federation, wait_for


@pytest.mark.parametrize(("error", "logged"), [(ExecuteBatchError, False), (KeyError, True)])
def test_only_a_hang_up_during_the_reply_stays_out_of_the_log(monkeypatch, caplog, error, logged):
    """The real race is too rare for a test, so the reply fails with the error that it causes."""
    replies = []

    def failing(reply):
        replies.append(reply)
        raise error("the reply was not sent")

    monkeypatch.setattr(calls, "_serialize", failing)
    request = pb.DescribeRequest(caller=pb.Caller(client_id="site-0")).SerializeToString()
    with federation() as sites:
        channel = sites.connection.channel.grpc
        call = channel.unary_unary(f"/{SERVICE}/Describe").future(request)
        wait_for(lambda: replies)
        call.cancel()
    assert ("the reply was not sent" in caplog.text) == logged
