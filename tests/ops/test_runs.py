"""An operator's control of several runs on one server."""

import json
import sys
from contextlib import contextmanager

import pytest

import fedserve
from fedserve.config import Config
from fedserve.errors import FedserveError
from fedserve.runs.allowlist import check_allowed
from tests.ops.harness import cli, consortium, submit, write_weights
from tests.server.harness import small_model, wait_for

BROKEN_TASK = "tests.ops.test_runs:task_with_a_faulty_metric"


def task_with_a_faulty_metric():
    def evaluate(model):
        if tried:
            raise RuntimeError("the metric broke")
        tried.append("at start")
        return 0.0

    tried = []

    return fedserve.Task(small_model(), evaluate=evaluate)


@contextmanager
def hosting(folder, **options):
    """Run `default` needs site-0, and site `roamer` may join any run."""
    write_weights(folder)
    settings = {"allowed_paths": [folder], "allowed_tasks": [BROKEN_TASK], **options}
    enrolled = (folder / "site-0.json").exists()
    with consortium(folder, count=1, stepped=False, enrolled=not enrolled, **settings) as group:
        if not enrolled:
            group.enrol("roamer", runs=None)
        yield group


def start(group, name, *lines):
    file = group.folder / f"{name}.toml"
    table = ["[run]", f'name = "{name}"', "clients_per_round = 1"]
    file.write_text(
        "\r\n".join([*table, *(lines or ['weights = "initial.safetensors"'])]), "utf-8-sig"
    )
    return cli("run", "start", file, "--state", group.state_dir)


def play(client):
    round_ = client.receive(small_model())
    assert submit(round_)
    return round_.number


def test_a_run_is_started_paused_resumed_and_stopped_without_a_restart(tmp_path):
    with hosting(tmp_path) as group:
        place = ("--state", group.state_dir)
        assert "run second: running" in start(group, "second")
        client = group.client("roamer", run="second")
        round_ = client.receive(small_model())
        assert "paused" in cli("run", "pause", "second", *place)
        assert submit(round_)
        group.wait_for_round(1, "second")
        play(group.client("site-0"))
        group.wait_for_round(1)
        assert group.run_status("second")["open_round"] is None

        cli("run", "resume", "second", *place)
        assert client.receive(small_model()).number == 2
        cli("run", "stop", "second", *place)
        assert client.receive(model := small_model()) is None
        assert (model["bias"] == 1).all()
        shown = json.loads(cli("run", "show", "second", "--json", *place))
        assert [round_["status"] for round_ in shown["rounds"]] == ["committed", "abandoned"]
        listed = cli("run", "list", *place).splitlines()
        assert [line.split(",")[0] for line in listed] == [
            "run default: running",
            "run second: stopped",
        ]
        with pytest.raises(FedserveError, match="name one of the server's runs"):
            cli("run", "pause", *place)


def test_an_operators_run_and_its_state_outlive_a_restart(tmp_path):
    with hosting(tmp_path) as group:
        start(group, "second")
        play(group.client("roamer", run="second"))
        group.wait_for_round(1, "second")
        group.operator.set_state("second", "paused")
    with hosting(tmp_path) as group:
        status = group.run_status("second")
        assert (status["state"], status["committed"]) == ("paused", 1)
        assert status["clients"][0]["client_id"] == "roamer"
    with hosting(tmp_path, allowed_paths=[]) as group:
        assert [run["name"] for run in group.operator.status()["runs"]] == ["default"]


def test_a_finished_run_continues_when_started_with_more_rounds(tmp_path):
    weights = 'weights = "initial.safetensors"'
    with hosting(tmp_path) as group:
        start(group, "second", weights, "rounds = 1")
        with pytest.raises(FedserveError, match="exists already, and is running"):
            start(group, "second", weights, "rounds = 2")
        client = group.client("roamer", run="second")
        play(client)
        wait_for(lambda: group.run_status("second")["state"] == "finished")
        with pytest.raises(FedserveError, match="seed was 0 and is now 1"):
            start(group, "second", weights, "rounds = 2", "seed = 1")
        assert "running, 1 of 2 rounds" in start(group, "second", weights, "rounds = 2")
        assert play(client) == 2
        with pytest.raises(FedserveError, match="in the server's config"):
            start(group, "DEFAULT")


def test_one_runs_failure_leaves_the_others_alone(tmp_path):
    with hosting(tmp_path) as group:
        start(group, "broken", f'task = "{BROKEN_TASK}"', 'rule = "fedavg"')
        play(group.client("roamer", run="broken"))
        wait_for(lambda: group.run_status("broken")["state"] == "failed")
        assert "the metric broke" in cli("status", group.state_dir)
        play(group.client("site-0"))
        group.wait_for_round(1)
        assert group.run_status()["committed"] == 1


def test_a_site_waits_for_its_run_and_learns_of_no_other(tmp_path):
    with hosting(tmp_path) as group:
        group.enrol("early", runs=["second"])
        with pytest.raises(
            fedserve.ConnectionFailed, match="second has not been started"
        ) as caught:
            group.client("early", patience_seconds=0).receive(small_model())
        assert "default" not in str(caught.value)
        start(group, "second")
        assert play(group.client("early")) == 1


def test_a_remote_operator_has_a_file_of_its_own(tmp_path):
    with hosting(tmp_path) as group:
        cli("enrol", "night-shift", "--operator", "--state", group.state_dir, "--out", tmp_path)
        remote = ("--credentials", tmp_path / "night-shift.json")
        client = group.client("site-0")
        for number in range(1, 21):
            assert play(client) == number
        group.wait_for_round(20)
        assert cli("audit", *remote) == cli("audit", group.state_dir)
        latest = json.loads(cli("audit", "--last", 18, *remote))["rounds"]
        assert [round_["number"] for round_ in latest] == list(range(3, 21))
        cli("revoke", "night-shift", "--state", group.state_dir)
        with pytest.raises(fedserve.ConnectionFailed, match="revoked"):
            cli("status", *remote)


PLANTED = "planted_module:anything"


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ({"task": PLANTED}, "allowed_tasks"),
        ({"rule": PLANTED}, "not installed"),
        ({"rule": "ensemble", "rule_params": {"members": ["krum", PLANTED]}}, "members"),
        (
            {"rule_params": {"members": [{"rule": "ensemble", "members": [{"rule": PLANTED}]}]}},
            "members",
        ),
        ({"weights": "{outside}/initial.safetensors"}, "allowed_paths"),
        ({"weights": "{allowed}/../initial.safetensors"}, "allowed_paths"),
        ({"weights": "{allowed}/link/initial.safetensors"}, "allowed_paths"),
        ({"weights": "initial.safetensors"}, "allowed_paths"),
        ({"task": "cifar10", "task_params": {"data_dir": "{outside}"}}, "task_params.data_dir"),
        ({"task": "cifar10", "task_params": {"data_dir": "~"}}, "task_params.data_dir"),
        ({"task": "cifar10", "task_params": {"data_dir": "{allowed}\0"}}, "task_params.data_dir"),
        ({"task": BROKEN_TASK, "task_params": {"x": [{"y": "{outside}"}]}}, "task_params.x"),
        *(({"name": name}, "not allowed") for name in ("../up", "<b>", "a\nb", "=1+1", "a\\b")),
    ],
)
def test_a_remote_run_names_no_code_or_file_beyond_the_config(
    tmp_path, monkeypatch, table, complaint
):
    (allowed := tmp_path / "allowed").mkdir()
    (allowed / "link").symlink_to(tmp_path)
    (tmp_path / "planted_module.py").write_text("anything = None")
    monkeypatch.syspath_prepend(tmp_path)
    text = json.dumps({"name": "remote", "weights": str(write_weights(allowed)), **table})
    table = json.loads(text.replace("{outside}", str(tmp_path)).replace("{allowed}", str(allowed)))
    if "task" in table:
        del table["weights"]
    with hosting(tmp_path, allowed_paths=[allowed]) as group:
        with pytest.raises(FedserveError, match=complaint):
            group.operator.start_run(table)
        assert [path.name for path in (group.state_dir / "runs").iterdir()] == ["default"]
    assert "planted_module" not in sys.modules


def test_what_the_config_uses_itself_is_allowed():
    own = {"task": "my:task", "task_params": {"folder": "data"}, "rule": "my:Rule"}
    config = Config.parse({"run": own})
    check_allowed(
        config.run[0].model_copy(update={"task_params": {"folder": "data", "n": 3}}), config
    )
    with pytest.raises(fedserve.ConfigError, match=r"task_params\.other"):
        check_allowed(config.run[0].model_copy(update={"task_params": {"other": "data"}}), config)
