"""Sites and operators on other systems, and behind other people's proxies."""

import json
import subprocess
import sys

import numpy as np
import pytest

import fedserve
from fedserve.wire.credentials import MAX_FILE_BYTES
from tests.ops.harness import cli, consortium
from tests.server.harness import free_port, listening, live_server, small_model, wait_for

AS_ON_WINDOWS = """
import sys, zoneinfo
import grpc, typer, fedserve.cli, fedserve.client.operator
for module in ("fcntl", "resource"):
    sys.modules[module] = None
sys.platform = "win32"
fedserve.cli.main()
"""


def test_a_number_may_be_a_client_id():
    with live_server(clients_per_round=1) as server:
        with fedserve.Client(server.address, client_id=np.int64(0)) as client:
            client.receive(small_model()).submit(1, np.ones(36))
        assert wait_for(server.history)[0].clients[0].client_id == "0"
        with pytest.raises(fedserve.ConfigError, match="a client id is text, not a float"):
            fedserve.Client(server.address, client_id=1.5)


def test_credentials_may_hold_a_bundle_of_authorities(tmp_path):
    with consortium(tmp_path) as group:
        fields = json.loads((file := tmp_path / "site-0.json").read_text())
        file.write_text(json.dumps({**fields, "ca": fields["ca"] * 200}))
        assert file.stat().st_size > 64 << 10
        assert group.client("site-0").session.caller.client_id == "site-0"
        file.write_bytes(b" " * (MAX_FILE_BYTES + 1))
        with pytest.raises(fedserve.ConfigError, match="larger than 4 MiB"):
            group.client("site-0")


def test_without_posix_an_operator_works_from_afar_and_a_server_says_why_not(tmp_path):
    def command(*arguments):
        program = [sys.executable, "-c", AS_ON_WINDOWS, *map(str, arguments)]
        return subprocess.run(program, capture_output=True, text=True, cwd=tmp_path)

    with consortium(tmp_path) as group:
        cli("enrol", "boss", "--operator", "--state", group.state_dir, "--out", tmp_path)
        remote = ["--credentials", "boss.json", "--address", group.server.address]
        assert "running" in command("status", *remote).stdout
        assert command("audit", "--out", "audit.json", *remote).returncode == 0
    for refused in (command("serve"), command("enrol", "x", "--all-runs")):
        assert "need Linux, macOS or WSL" in refused.stderr and "Traceback" not in refused.stderr


def test_certify_says_which_names_java_cannot_dial(tmp_path):
    said = cli("certify", "fed_server", "fed-server", "--state", tmp_path)
    assert said.count("Java") == 1 and "Java clients cannot dial fed_server" in said


@pytest.mark.heavy
def test_nginx_refusing_a_large_upload_is_named_and_not_retried(tmp_path):
    model, port = {"w": np.zeros(1 << 20, np.float32)}, free_port()
    with fedserve.Server({"clients_per_round": 1}, task=fedserve.Task(model)) as server:
        folders = "".join(
            f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        site = f"listen 127.0.0.1:{port} http2; location / {{ grpc_pass {server.address}; }}"
        (tmp_path / "nginx.conf").write_text(
            "daemon off; master_process off; pid nginx.pid; events {} "
            f"http {{ access_log off; {folders} server {{ {site} }} }}"
        )
        with subprocess.Popen(["nginx", "-p", tmp_path, "-c", "nginx.conf", "-e", "log"]) as nginx:
            try:
                wait_for(lambda: listening(port))
                with (
                    pytest.raises(fedserve.ConnectionFailed, match=r"413.*client_max_body_size"),
                    fedserve.Client(f"127.0.0.1:{port}", "a", patience_seconds=30) as client,
                ):
                    client.receive(model).submit(1, np.ones(1 << 20))
            finally:
                nginx.kill()
