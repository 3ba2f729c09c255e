"""Each of docs/recipes.md, applied to the starter project. The server and its sites are threads."""

import re
import shlex
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import fedserve
from fedserve.config import RunConfig, load_config
from tests.ops.harness import cli
from tests.ops.test_trackers import curves

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
RECIPES = dict(re.findall(r"^## (.*)\n((?:(?!^## ).*\n)*)", PAGE, re.M))


def blocks(title, start):
    """Those in that language, or for that file."""
    found = re.findall(r"^```(\w+)\n(.*?)^```", RECIPES[title], re.S | re.M)
    return "".join(text for kind, text in found if start == kind or text.startswith(f"# {start}\n"))


def commands(title):
    return "".join(cli(*shlex.split(line)[1:]) for line in blocks(title, "sh").splitlines())


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    cli("init", tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.syspath_prepend(tmp_path / "project")
    yield
    sys.modules.pop("my_task", None)


@contextmanager
def served(title, **changes):
    with Path("my_task.py").open("a") as module:
        module.write(blocks(title, "my_task.py"))
    texts = Path("fedserve.toml").read_text(), blocks(title, "fedserve.toml")
    starter, added = (tomllib.loads(text).get("run", {}) for text in texts)
    run = RunConfig.parse(starter | added | changes).relative_to(Path.cwd())
    with fedserve.Server(run.model_dump(), state_dir="state") as server:
        yield server


def take_part(title, server, count=3):
    script = Path("client.py").read_text()
    if loop := blocks(title, "client.py"):
        script = f"import torch\n{script.partition('# Once')[0]}{loop}"

    def site(name):
        own = re.sub(r"name = sys.*", f"name = {name!r}", script).replace(
            "127.0.0.1:7040", server.address
        )
        exec(own, {})

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(site, (f"site-{index}" for index in range(count))))
    return server.history()


def test_evaluate_at_the_sites():
    with served(title := "Evaluate at the sites") as server:
        history, shown = take_part(title, server), commands(title)
    assert history[-1].evaluated_round == 10 and history[-1].metrics["accuracy"] > 0.8
    assert history[-2].metrics["loss"] < history[0].metrics["loss"]
    assert f"accuracy {history[-1].metrics['accuracy']:.4g}" in " ".join(shown.split())


def test_schedule():
    with served("Schedule") as server:
        rates = [record.config["learning_rate"] for record in take_part("Schedule", server)]
    assert rates == sorted(rates, reverse=True) and rates[0] == 0.1 and 0 < rates[-1] < 0.01


def test_steer_a_live_run():
    with served(title := "Steer a live run") as server:
        commands(title)
        history = take_part(title, server, 5)
    last = history[-1]
    assert (last.number, last.rule, len(last.clients), last.config["learning_rate"]) == (
        20,
        "trimmed-mean",
        5,
        0.01,
    )


def test_warm_start():
    with fedserve.Server(
        load_config(Path("fedserve.toml")).run[0].model_dump() | {"seed": 5}
    ) as earlier:
        cli("export", earlier.state_dir, "start.safetensors")
    with served("Warm start") as server:
        np.testing.assert_equal(server.weights(), load_file("start.safetensors"))


def test_stop_early():
    with served("Stop early") as server:
        history, said = take_part("Stop early", server), commands("Stop early")
    committed = [record for record in history if record.status == "committed"]
    best = max(committed, key=lambda record: record.validation_score)
    assert best is committed[-4] and f"round {best.number} to best.safetensors" in said


def test_fedbn():
    with served("FedBN") as server:
        history = take_part("FedBN", server)
        assert not any(name.startswith("1.") for name in server.weights())
    assert history[-1].rule == "guard" and history[-1].validation_score > 0.7


def test_scaffold():
    with served("SCAFFOLD") as server:
        history = take_part("SCAFFOLD", server)
    assert history[-1].validation_score > 0.8 and not any(record.alert for record in history)


@pytest.mark.heavy
def test_track(capsys):
    with served("Track") as server:
        history = take_part("Track", server)
    assert [step for step, _ in curves(Path("logs"))["server/validation_score"]] == [
        x.number for x in history
    ]
    assert "10 {}" in capsys.readouterr().out
    client = pytest.importorskip("mlflow").MlflowClient(f"sqlite:///{Path.cwd()}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("fedserve").experiment_id])
    assert run.data.metrics["server/validation_score"] == history[-1].validation_score
