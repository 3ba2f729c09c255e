"""Every call against every kind of caller that must not get through."""

from contextlib import suppress
from dataclasses import replace

import grpc
import pytest

from fedserve.access.enrolment import revoke
from fedserve.access.files import operator_path
from fedserve.access.members import read_members
from fedserve.client.channel import Channel
from fedserve.wire import federation_pb2 as site_pb
from fedserve.wire import operator_pb2 as operator_pb
from fedserve.wire.chunks import frame
from fedserve.wire.credentials import Credentials
from tests.ops.harness import consortium
from tests.server.harness import names

UNAUTHENTICATED, DENIED = grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED
SITE_CALLS = list(site_pb.DESCRIPTOR.services_by_name["Federation"].methods)
OPERATOR_CALLS = list(operator_pb.DESCRIPTOR.services_by_name["Operator"].methods)

# Caller -> whose token it sends, whom it claims to be, and what a site's call answers.
CALLERS = {
    "none": (None, "site-0", UNAUTHENTICATED),
    "unknown": ("unknown", "site-0", UNAUTHENTICATED),
    "the stored hash as a token": ("hash", "site-0", UNAUTHENTICATED),
    "revoked": ("site-2", "site-2", UNAUTHENTICATED),
    "revoked operator": ("former", "site-0", UNAUTHENTICATED),
    "another run's site": ("outsider", "outsider", DENIED),
    "a site claiming another's id": ("site-1", "site-0", DENIED),
}


@pytest.fixture(scope="module", params=["tls", "plaintext"])
def scene(request, tmp_path_factory):
    """An open round in which site-0 may download the model and upload."""
    folder = tmp_path_factory.mktemp("callers")
    with consortium(folder, tls=request.param == "tls") as group:
        group.enrol("outsider", runs=["other"])
        group.enrol("former", role="operator", runs=None)
        group.round = group.open([group.client(name) for name in names(3)])[0]
        for name in ("site-2", "former"):
            revoke(group.state_dir, name)
        yield group


def messages_for(scene, call, claimed):
    """What would succeed, coming from the right caller."""
    caller, assignment = site_pb.Caller(run="default", client_id=claimed), scene.round.assignment
    if call.name in ("Upload", "Send"):
        header, parts = scene.round.encode(1)
        header.caller.CopyFrom(caller)
        return [site_pb.UploadRequest(header=header).SerializeToString(), *frame(parts)]
    request = {
        "Dashboard": operator_pb.DashboardRequest(),
        "Describe": site_pb.DescribeRequest(caller=caller),
        "Poll": site_pb.PollRequest(caller=caller),
        "Download": site_pb.DownloadRequest(caller=caller, hash=assignment.model_hash),
        "Decline": site_pb.DeclineRequest(caller=caller, round=assignment.round),
        "Report": site_pb.ReportRequest(
            caller=caller, model_hash=assignment.model_hash, metrics={"loss": 1}
        ),
        "SetRunSettings": operator_pb.SetRunSettingsRequest(settings_json='{"rounds": 1}'),
        "Leave": site_pb.LeaveRequest(caller=caller),
        "Status": operator_pb.StatusRequest(),
        "StartRun": operator_pb.StartRunRequest(config_json='{"name": "x", "task": "cifar10"}'),
        "SetRunState": operator_pb.SetRunStateRequest(run="default", state="STOPPED"),
        "History": operator_pb.HistoryRequest(),
        "Revoke": operator_pb.RevokeRequest(name="site-0"),
    }[call.name]
    return [request.SerializeToString()]


def attempt(scene, call, holder, claimed):
    """The call's status, and every message that came back."""
    own = Credentials.load(operator_path(scene.state_dir))
    if holder in ("unknown", "hash", None):
        stored = read_members(scene.state_dir)["site-0"].token_hash
        credentials = replace(own, token=stored if holder == "hash" else "fedserve_guess")
    else:
        credentials = own if holder == "own" else Credentials.load(scene.folder / f"{holder}.json")
    channel, received = Channel(scene.server.address, credentials), []
    method = channel.grpc.stream_stream(f"/{call.containing_service.full_name}/{call.name}")
    with channel.grpc:
        replies = method(
            iter(messages_for(scene, call, claimed)), 30, channel.metadata if holder else ()
        )
        with suppress(grpc.RpcError):
            for reply in replies:
                received.append(reply)
        return replies.code(), received


def assert_untouched(scene):
    (run,) = scene.operator.status()["runs"]
    assert (run["state"], run["open_round"]["awaited"]) == ("running", ["site-0", "site-1"])


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("call", [*SITE_CALLS, *OPERATOR_CALLS], ids=lambda call: call.name)
def test_a_wrong_caller_is_refused_and_receives_nothing(scene, call, caller):
    holder, claimed, expected = CALLERS[caller]
    assert attempt(scene, call, holder, claimed) == (expected, [])
    assert_untouched(scene)


@pytest.mark.parametrize("call", OPERATOR_CALLS, ids=lambda call: call.name)
def test_a_site_cannot_make_an_operators_call(scene, call):
    assert attempt(scene, call, "site-0", "site-0") == (DENIED, [])
    assert_untouched(scene)


@pytest.mark.parametrize("call", SITE_CALLS, ids=lambda call: call.name)
def test_an_operator_cannot_act_as_a_site(scene, call):
    assert attempt(scene, call, "own", "site-0") == (DENIED, [])
    assert_untouched(scene)


def test_the_same_download_succeeds_for_the_right_site(scene):
    (download,) = (call for call in SITE_CALLS if call.name == "Download")
    code, received = attempt(scene, download, "site-0", "site-0")
    assert code == grpc.StatusCode.OK
    assert sum(map(len, received)) >= 36 * 4


@pytest.mark.parametrize("call", OPERATOR_CALLS, ids=lambda call: call.name)
def test_an_operators_call_needs_credentials_even_where_sites_do_not(tmp_path, call):
    with consortium(tmp_path, tls=False, enrolled=False) as group:
        path = f"/{call.containing_service.full_name}/{call.name}"
        with Channel(group.server.address).grpc as channel, pytest.raises(grpc.RpcError) as caught:
            list(channel.unary_stream(path)(b"", 30))
    assert caught.value.code() == UNAUTHENTICATED
