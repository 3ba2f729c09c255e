"""The commands as a user types them, in processes of their own."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from safetensors.numpy import load_file
from typer.main import get_command

import fedserve
from fedserve.cli import build_app
from fedserve.client.connection import Connection
from fedserve.config import load_config
from fedserve.wire import federation_pb2 as pb
from fedserve.wire.credentials import Credentials
from tests.ops.harness import HOSTILE_TEXT, cli, write_weights
from tests.server.harness import fedserve_command, free_port, serving, small_model, wait_for


def write_config(folder, *more):
    """As Notepad saves it."""
    write_weights(folder)
    lines = ["[server]", f'listen = "127.0.0.1:{free_port()}"', 'device = "cpu"', "[[run]]"]
    lines += ['name = "hearts"', 'weights = "initial.safetensors"', *more]
    (folder / "fedserve.toml").write_text("\n".join(lines), "utf-8-sig", newline="\r\n")
    return folder / "fedserve.toml"


def wait_until_listening(config, times=1):
    wait_for(lambda: config.with_suffix(".log").read_text().count("listening on") == times)


def train(file):
    model = small_model()
    with fedserve.Client(credentials=file, patience_seconds=60) as client:
        for round_ in client.rounds(model):
            model["bias"] += 1
            round_.submit(10)
    return model["bias"].tolist()


def test_three_commands_bring_three_sites_to_training_over_tls(tmp_path):
    config = write_config(tmp_path, "clients_per_round = 3", "min_clients = 3", "rounds = 2")
    for command in (["certify", "localhost"], ["enrol", "a", "b", "c"]):
        assert fedserve_command(*command, cwd=tmp_path).returncode == 0
    files = [tmp_path / f"{site}.json" for site in "abc"]
    with serving(config, "--log-format", "json", "--log-level", "debug") as server:
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(train, files)) == [[2.0] * 4] * 3
        status = fedserve_command("status", cwd=tmp_path)
        assert "TLS until" in status.stdout
        assert "run hearts: finished, 2 of 2 rounds" in status.stdout
        assert (status.stderr, "\x1b" in status.stdout) == ("", False)
        with pytest.raises(fedserve.ConnectionFailed):
            fedserve.Client(Credentials.load(files[0]).address, "a").receive(small_model())

        children = psutil.Process(server.pid).children(recursive=True)
        server.send_signal(signal.SIGINT)
        assert (server.wait(60), children) == (0, [])

    log = config.with_suffix(".log").read_text()
    committed = [line for line in map(json.loads, log.splitlines()) if "round" in line]
    assert [(line["run"], line["round"], line["chosen"]) for line in committed] == [
        ("hearts", 1, "screened-mean"),
        ("hearts", 2, "screened-mean"),
    ]
    for file in [*files, tmp_path / "state/operator.json"]:
        assert Credentials.load(file).token not in log

    assert json.loads(cli("export", config, tmp_path / "out.safetensors", "--json"))["round"] == 2
    assert (load_file(tmp_path / "out.safetensors")["bias"] == 2).all()
    absent = fedserve_command("status", cwd=tmp_path)
    assert (absent.returncode, absent.stdout) == (1, "")
    assert absent.stderr.startswith("error: no server answers") and absent.stderr.count("\n") == 1


def test_a_damaged_run_does_not_keep_the_others_from_starting(tmp_path):
    config = write_config(tmp_path, "[[run]]", 'name = "lungs"', 'weights = "initial.safetensors"')
    with serving(config):
        wait_until_listening(config)
    for file in (tmp_path / "state/runs/hearts/checkpoints").iterdir():
        file.write_bytes(b"damaged")
    with serving(config):
        wait_until_listening(config, times=2)
        runs = json.loads(cli("status", config, "--json"))["runs"]
        with closing(Connection(load_config(config).server.listen)) as connection:
            caller = pb.Caller(run="lungs", client_id="a")
            connection.leave(pb.LeaveRequest(caller=caller, reason=HOSTILE_TEXT))
    assert [(run["name"], run["state"]) for run in runs] == [
        ("hearts", "failed"),
        ("lungs", "running"),
    ]
    log = config.with_suffix(".log").read_text().splitlines()
    assert any("ERROR [hearts] failed" in line for line in log)
    assert log[-1].endswith("[lungs] a left: " + HOSTILE_TEXT.replace("\n", "\\n"))


def test_every_commands_help_has_an_example():
    commands = [get_command(build_app())]
    for command in commands:
        commands += getattr(command, "commands", {}).values()
        assert "Example" in f"{command.help} {command.epilog}", command.name


def test_help_shows_defaults_without_markup():
    assert " [default: fedserve.toml]" in " ".join(cli("serve", "--help").split())


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "fedserve", "--help"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    loaded = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in loaded
    assert not loaded & {"numpy", "torch", "grpc", "pydantic", "cryptography", "rich"}


def test_the_shell_completes_commands():
    asking = {
        "_FEDSERVE_COMPLETE": "complete_bash",
        "COMP_WORDS": "fedserve run p",
        "COMP_CWORD": "2",
    }
    assert fedserve_command(env=os.environ | asking).stdout.split() == ["pause"]
