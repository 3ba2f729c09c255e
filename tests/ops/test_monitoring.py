"""The HTTP port, health checks and reflection."""

import json
import shutil
import socket
import subprocess
from contextlib import closing, suppress
from http.client import HTTPConnection
from urllib.parse import quote

import jsonschema
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from prometheus_client.parser import text_string_to_metric_families

import fedserve
from fedserve.access.members import read_members
from fedserve.client.channel import Channel
from fedserve.client.operator import OperatorClient
from fedserve.server.monitor.status import schema_json
from fedserve.server.monitor.web import MAX_CONNECTIONS
from fedserve.wire.credentials import Credentials
from tests.ops.harness import cli, consortium, judged_rounds, submit
from tests.server.harness import free_port, small_model, wait_for


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    settings = {"http": "127.0.0.1:0", "http_hosts": ["Monitor.example.org"]}
    with judged_rounds(tmp_path_factory.mktemp("monitored"), **settings) as made:
        with pytest.raises(fedserve.UpdateRefused):
            submit(made.clients[0].receive(small_model()), float("nan"))
        made.http = made.server.app.status.http.removeprefix("http://")
        made.as_operator = bearer(Credentials.load(made.state_dir / "operator.json").token)
        yield made


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def fetch(address, path, method="GET", **headers):
    with closing(HTTPConnection(address, timeout=30)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_metrics_tell_what_the_rounds_did(group):
    families = text_string_to_metric_families(fetch(group.http, "/metrics")[1])
    samples = [sample for family in families for sample in family.samples]

    def value(name, **labels):
        wanted = (f"fedserve_{name}", {"run": "default", **labels})
        (found,) = (sample.value for sample in samples if (sample.name, sample.labels) == wanted)
        return found

    assert value("rounds_total", status="committed") == 2
    assert value("rule_chosen_total", rule="judge") == 2
    assert value("validation_score") == pytest.approx(0.5)
    assert (value("estimated_attackers"), value("alert"), value("awaited_clients")) == (1, 1, 3)
    assert value("refused_updates_total", reason="values") == 1
    assert value("updates_total", outcome="excluded") == 2
    assert value("transfer_bytes_total", direction="upload") == 8 * 36 * 4
    for phase in ("collect", "download", "ingest", "rule", "validation", "commit"):
        assert value("round_phase_seconds_count", phase=phase) == 2
    assert not [sample for sample in samples if "site-" in str(sample.labels)]


@pytest.mark.heavy
@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_promtool_finds_no_fault(group):
    text = fetch(group.http, "/metrics")[1]
    check = subprocess.run(
        ["promtool", "check", "metrics"], input=text, text=True, capture_output=True
    )
    assert (check.returncode, check.stdout + check.stderr) == (0, "")


@pytest.mark.heavy
@pytest.mark.skipif(not shutil.which("prometheus"), reason="Prometheus is not installed")
def test_prometheus_scrapes_the_server(group, tmp_path):
    job = {"job_name": "fedserve", "static_configs": [{"targets": [group.http]}]}
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"

    def scraped():
        query = quote('fedserve_rule_chosen_total{rule="judge"}')
        with suppress(OSError, ValueError):
            return json.loads(fetch(address, f"/api/v1/query?query={query}")[1])["data"]["result"]

    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command = ["prometheus", *flags, f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=tmp_path) as prometheus:
        try:
            (series,) = wait_for(scraped)
        finally:
            prometheus.kill()
    assert series["value"][1] == "2"


@pytest.mark.parametrize("path", ["/", "/metrics", "/api/status", "/api/rounds"])
def test_the_host_header_is_checked_and_nothing_can_be_changed(group, path):
    for host in ("localhost:9", "[::1]", group.http, "monitor.example.org"):
        assert fetch(group.http, path, Host=host, **group.as_operator)[0] == 200
    for host in ("rebound.example.org", "127.0.0.1.example.org", "localhost.example.org", "", "["):
        status, body = fetch(group.http, path, Host=host, **group.as_operator)
        assert (status, "http_hosts" in body) == (403, True)
    for method in ("POST", "PUT", "DELETE"):
        assert fetch(group.http, path, method, **group.as_operator)[0] == 405


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/../web.py", 404),
        ("/api/rounds?run=../..", 400),
        ("/api/rounds?after=x", 400),
        ("/api/rounds?after=" + "9" * 30, 400),
    ],
)
def test_a_bad_request_is_refused(group, path, status):
    assert fetch(group.http, path, **group.as_operator)[0] == status


def test_a_probe_may_call_the_server_by_any_name(group):
    assert fetch(group.http, "/healthz", Host="10-0-0-7.pod.cluster.local") == (200, "ok\n")


def pass_of(link):
    return bearer(link.strip().partition("#pass=")[2])


@pytest.mark.parametrize("path", ["/api/status", "/api/rounds", "/%61pi/status", "//api/status"])
def test_what_names_sites_is_for_operators(group, path):
    site = Credentials.load(group.folder / "site-0.json").token
    stored_hash = read_members(group.state_dir)["operator"].token_hash
    for headers in ({}, bearer(""), bearer(site), bearer(stored_hash), bearer("\xff")):
        status, body = fetch(group.http, path, **headers)
        assert status in (401, 404) and "site-" not in body
    if path.startswith("/api"):
        assert "fedserve dashboard" in body
        status, body = fetch(group.http, path, **pass_of(cli("dashboard", group.state_dir)))
        assert status == 200 and "site-2" in body


def test_a_pass_only_reads_outlives_a_restart_and_ends_with_its_operator(tmp_path):
    def status(group, **headers):
        return fetch(
            group.server.app.status.http.removeprefix("http://"), "/api/status", **headers
        )[0]

    with consortium(tmp_path, tls=False, enrolled=False, http="127.0.0.1:0") as group:
        assert status(group) == 200
        group.enrol("site-0")
        assert status(group) == 401
        group.enrol("guest", role="operator", runs=None)
        link = cli("dashboard", "--credentials", tmp_path / "guest.json")
        impostor = Credentials("guest", group.server.address, link.strip().partition("=")[2])
        with pytest.raises(fedserve.ConnectionFailed, match="does not know these credentials"):
            OperatorClient(Channel(group.server.address, impostor)).status()
    with consortium(tmp_path, tls=False, enrolled=False, http="127.0.0.1:0") as group:
        assert status(group, **pass_of(link)) == 200
        group.operator.revoke("guest")
        assert status(group, **pass_of(link)) == 401


def test_status_follows_its_published_schema(group):
    schema = json.loads(schema_json())
    report = group.operator.status()
    jsonschema.validate(report, schema)
    assert report["runs"][0].keys() == schema["$defs"]["RunStatus"]["properties"].keys()
    report["runs"][0]["state"] = "confused"
    assert not jsonschema.Draft202012Validator(schema).is_valid(report)


def test_a_connection_that_sends_nothing_is_cut(group, monkeypatch):
    monkeypatch.setattr("fedserve.server.monitor.web.CONNECTION_SECONDS", 0.2)
    host, port = group.http.split(":")
    with socket.create_connection((host, int(port)), timeout=30) as idle, suppress(ConnectionError):
        idle.sendall(b"GET /healthz HT")
        assert idle.recv(100) == b""


def test_idle_http_connections_are_bounded_and_their_places_come_back(group):
    host, port = group.http.split(":")
    idle = [socket.create_connection((host, int(port))) for _ in range(MAX_CONNECTIONS)]
    with pytest.raises(ConnectionError):
        fetch(group.http, "/healthz")
    assert group.run_status()["state"] == "running"
    for connection in idle:
        connection.close()

    def healthy():
        with suppress(ConnectionError):
            return fetch(group.http, "/healthz") == (200, "ok\n")

    wait_for(healthy)


def test_the_http_port_follows_listen_and_only_an_explicit_one_must_be_free(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        options = {"tls": False, "enrolled": False, "listen": f"127.0.0.3:{port - 1}"}
        with (
            pytest.raises(fedserve.ConfigError, match="cannot serve HTTP"),
            consortium(tmp_path, http=f"127.0.0.1:{port}", **options),
        ):
            pass
        with consortium(tmp_path, http=None, **options) as moved:
            elsewhere = moved.operator.status()["server"]["http"].removeprefix("http://")
            assert fetch(elsewhere, "/healthz")[0] == 200
    with consortium(tmp_path, http=None, **options) as usual:
        assert usual.server.app.status.http == f"http://127.0.0.1:{port}"
    with consortium(tmp_path, http=False, **options) as without:
        assert without.server.app.status.http is None


def test_health_and_reflection_serve_a_client_that_has_no_stubs(group):
    site = Channel(group.server.address, Credentials.load(group.folder / "site-0.json"))
    with site.grpc as channel:
        for service in ("", "fedserve.v1.Federation", "fedserve.v1.Operator"):
            request = health_pb2.HealthCheckRequest(service=service)
            reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=30)
            assert reply.status == health_pb2.HealthCheckResponse.SERVING

        database = ProtoReflectionDescriptorDatabase(channel)
        pool = DescriptorPool(database)
        services = {name: pool.FindServiceByName(name) for name in database.get_services()}
        assert "Revoke" in services["fedserve.v1.Operator"].methods_by_name
        describe = services["fedserve.v1.Federation"].methods_by_name["Describe"]
        call = channel.unary_unary("/fedserve.v1.Federation/Describe")
        reply = GetMessageClass(describe.output_type).FromString(call(b"", 30, site.metadata))
        assert reply.caller.client_id == "site-0"
