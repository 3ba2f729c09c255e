import json
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import grpc
import pytest

import fedserve
from fedserve.access.certificates import certify, load_certificate
from fedserve.access.enrolment import enrol
from fedserve.errors import StateError
from fedserve.wire.addresses import split_address
from tests.ops.harness import cli, consortium, submit
from tests.server.harness import small_model, wait_for


def failure_of(client):
    """A client that retried instead would end with "gave up"."""
    with client, pytest.raises(fedserve.ConnectionFailed, match=r"^cannot connect") as caught:
        client.receive(small_model())
    return str(caught.value)


def edited(file, **changes):
    file.write_text(json.dumps({**json.loads(file.read_text()), **changes}))
    return file


def test_wrong_ca(tmp_path):
    with consortium(tmp_path) as group:
        edited(tmp_path / "site-0.json", ca=certify(tmp_path / "other", []).authority)
        message = failure_of(group.client("site-0", patience_seconds=20))
    assert "from the CA in these credentials" in message
    assert "fedserve enrol" in message


def test_a_name_missing_from_the_certificate_can_be_added_while_serving(tmp_path):
    with consortium(tmp_path, listen="127.0.0.2:0", enrolled=False) as group:
        enrol(group.state_dir, ["site-0"], "127.0.0.1:1", tmp_path, runs=None)
        options = {"address": group.server.address, "patience_seconds": 20}
        message = failure_of(group.client("site-0", **options))
        assert "does not name 127.0.0.2" in message
        assert "fedserve certify" in message
        cli("certify", "127.0.0.2", "--state", group.state_dir)
        assert submit(group.open([group.client("site-0", **options)])[0])


@contextmanager
def serving_as_it_is(certificate):
    """fedserve itself would renew an expired certificate, or refuse to start."""
    server = grpc.server(ThreadPoolExecutor(1))
    credentials = grpc.ssl_server_credentials([(certificate.key, certificate.chain)])
    port = server.add_secure_port("127.0.0.1:0", credentials)
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(0).wait()


def test_expired_certificate(tmp_path):
    with serving_as_it_is(certify(tmp_path, [], life=timedelta(hours=-1))) as address:
        (file,) = enrol(tmp_path, ["a"], address, tmp_path, runs=None)
        message = failure_of(fedserve.Client(credentials=file, patience_seconds=20))
    assert "has expired" in message
    assert "fedserve certify" in message


def test_plaintext_to_a_tls_port(tmp_path):
    with consortium(tmp_path) as group:
        message = failure_of(fedserve.Client(group.server.address, "site-0", patience_seconds=20))
    assert "needs TLS" in message
    assert "credentials=" in message


def test_tls_to_a_plaintext_port(tmp_path):
    with consortium(tmp_path, tls=False) as group:
        edited(tmp_path / "site-0.json", ca=certify(group.state_dir, []).authority)
        assert "restart the server" in failure_of(group.client("site-0", patience_seconds=20))


def test_an_absent_tls_server_is_waited_for(tmp_path):
    with consortium(tmp_path):
        client = fedserve.Client(credentials=tmp_path / "site-0.json", patience_seconds=0.3)
    with client, pytest.raises(fedserve.ConnectionFailed, match="gave up"):
        client.receive(small_model())


def test_a_token_is_not_sent_in_plaintext_off_loopback(tmp_path, monkeypatch):
    (file,) = enrol(tmp_path, ["a"], "127.0.0.1:7040", tmp_path, runs=None)
    monkeypatch.setattr(grpc, "insecure_channel", lambda *_: pytest.fail("a channel was opened"))
    with pytest.raises(fedserve.ConfigError, match="plaintext"):
        fedserve.Client("server.invalid:7040", credentials=file)


@pytest.mark.parametrize(
    ("certified", "enrolled", "fix"),
    [
        (False, False, "certify HOST` and `fedserve enrol"),
        (True, False, "run `fedserve enrol SITE` first"),
        (False, True, "run `fedserve certify HOST` first"),
    ],
)
def test_another_address_is_refused_without_tls_and_sites(tmp_path, certified, enrolled, fix):
    if enrolled:
        enrol(tmp_path / "state", ["a"], "127.0.0.1:7040", tmp_path, runs=None)
    with (
        pytest.raises(fedserve.ConfigError, match=fix),
        consortium(tmp_path, tls=certified, listen="server.invalid:0"),
    ):
        pass


def served_serial(group):
    context = ssl.create_default_context(cadata=load_certificate(group.state_dir).authority)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    context.set_alpn_protocols(["h2"])
    plain = socket.create_connection(split_address(group.server.address))
    with context.wrap_socket(plain, server_hostname="localhost") as secure:
        return secure.getpeercert()["serialNumber"]


def test_renewal_needs_no_restart_and_no_new_credentials(tmp_path):
    with consortium(tmp_path) as group:
        before = served_serial(group)
        cli("certify", "--state", group.state_dir)
        assert served_serial(group) != before
        assert submit(group.open([group.client("site-0")])[0])


def test_a_running_server_renews_a_certificate_that_is_about_to_expire(tmp_path, monkeypatch):
    monkeypatch.setattr("fedserve.server.app._RENEWAL_CHECK_SECONDS", 0.1)
    with consortium(tmp_path) as group:
        certify(group.state_dir, ["fl.example.org"], life=timedelta(days=3))
        wait_for(lambda: load_certificate(group.state_dir).remaining > timedelta(days=300))
        assert load_certificate(group.state_dir).hosts[0] == "fl.example.org"


def test_an_expired_certificate_is_renewed_at_start_or_refused(tmp_path):
    state, key = tmp_path / "state", tmp_path / "state/access/ca.key"
    certify(state, [], life=timedelta(hours=-1))
    key.rename(tmp_path / "vault")
    with pytest.raises(StateError, match="has expired"), consortium(tmp_path, tls=False):
        pass
    (tmp_path / "vault").rename(key)
    with consortium(tmp_path, tls=False) as group:
        assert submit(group.open([group.client("site-0")])[0])


def test_a_lost_certificate_does_not_turn_tls_off(tmp_path):
    certify(tmp_path / "state", [])
    (tmp_path / "state/access/server.pem").unlink()
    with pytest.raises(StateError, match="fedserve certify"), consortium(tmp_path, tls=False):
        pass


SITE_WITH_WORKERS = """
import sys, torch, fedserve
from torch.utils.data import DataLoader, TensorDataset

model = torch.nn.Linear(8, 4)
data = TensorDataset(torch.ones(12))
loader = DataLoader(data, batch_size=3, num_workers=2, multiprocessing_context="fork")
with fedserve.Client(credentials=sys.argv[1], patience_seconds=60) as client:
    for round_ in client.rounds(model):
        for (batch,) in loader:
            model.bias.data += batch.sum()
        assert round_.submit(len(data))
print(model.bias.tolist())
"""


def test_a_data_loader_with_forked_workers_trains_across_rounds(tmp_path):
    with consortium(tmp_path, count=1, stepped=False, run={"rounds": 5}):
        command = [sys.executable, "-c", SITE_WITH_WORKERS, tmp_path / "site-0.json"]
        site = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert site.returncode == 0, site.stderr
    assert json.loads(site.stdout) == [60.0] * 4
