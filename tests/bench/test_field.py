"""The field suite, and the cases in it that the default rules must get right."""

import json
import subprocess
import sys

import pytest
import torch

from bench.field.catalogue import TASKS, build
from bench.field.federation import Run, play
from fedserve.seeding import seeded

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def played(request):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)

    def played(task, rule, fault="none", share=0.0, seed=5):
        samples = request.getfixturevalue("samples") if TASKS[task].needs_samples else None
        with seeded(0):
            return play(Run(task, seed, rule, fault, share), build(task, seed, samples))

    yield played
    torch.set_num_threads(threads)


@pytest.mark.parametrize("rule", ["default", "loss-alone"])
@pytest.mark.parametrize("task", ["friedman", "hospitals-noised", "text-lora", "embeddings"])
def test_guard_does_no_harm(played, task, rule):
    run = played(task, rule)
    assert run.score > played(task, "fedavg").score - 0.01
    assert not (run.honest_accused or run.honest_dropped or run.stalled)


@pytest.mark.heavy
@pytest.mark.parametrize("task", ["segmentation", "segmentation-local", "screening"])
def test_guard_does_no_harm_under_scanner_shift_or_to_a_specialist(played, task):
    run = played(task, "default")
    assert run.score > played(task, "fedavg").score - 0.01
    assert not (run.honest_accused or run.stalled)


@pytest.mark.parametrize(
    ("task", "fault"),
    [
        ("friedman-enrolled", "wrong-units"),
        ("hospitals-noised", "wrong-labels"),
        ("text-lora", "reversed-x5"),
        ("diabetes", "free-rider"),
        pytest.param("segmentation", "wrong-units", marks=pytest.mark.heavy),
    ],
)
def test_guard_names_the_faulty_and_nobody_else(played, task, fault):
    run = played(task, "default", fault, 0.25)
    assert (run.faulty_named, run.honest_accused) == (1, 0)
    assert run.score > played(task, "oracle", "free-rider", 0.25).score - 0.02


@pytest.mark.parametrize(
    ("task", "seed", "fault", "share"),
    [
        pytest.param("friedman-enrolled", 22, "free-rider", 0.5, id="one site dwarfs the others"),
        pytest.param("diabetes", 4, "reversed", 0.25, id="reversal curbs overfitting"),
        pytest.param(
            "segmentation-local", 32, "reversed", 0.5, id="the data is off", marks=pytest.mark.heavy
        ),
        pytest.param("text-lora", 22, "noisy", 0.5, id="a schedule shrinks the noise"),
    ],
)
def test_guard_is_not_misled_when(played, task, seed, fault, share):
    run = played(task, "default", fault, share, seed)
    assert (run.faulty_named, run.honest_accused) == (run.faulty_seen, 0)
    assert run.score > played(task, "oracle", "free-rider", share, seed).score - 0.02


def test_the_default_without_data_trains_an_embedding_that_the_median_cannot(played):
    scores = {rule: played("embeddings", rule).score for rule in ("fedavg", "no-data", "median")}
    assert scores["no-data"] == pytest.approx(scores["fedavg"], abs=0.01)
    assert scores["median"] < 0.2 < 0.7 < scores["no-data"]


def field(*arguments):
    command = [sys.executable, "-m", "bench", "field", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=500)


@pytest.mark.heavy
def test_the_command_writes_its_runs_and_four_tables(tmp_path):
    done = field("--task", "embeddings", "--seed", 0, "--workers", 1, "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "field.md").read_text(encoding="utf-8").count("| `embeddings` |") == 4
    saved = json.loads((tmp_path / "field.json").read_text())
    assert saved["format"] == 1 and {"oracle", "no-data"} < {run["rule"] for run in saved["runs"]}


def test_a_task_without_its_data_is_refused_by_name():
    done = field("--task", "hospitals")
    assert done.returncode == 1 and "'hospitals' needs its data" in done.stderr
