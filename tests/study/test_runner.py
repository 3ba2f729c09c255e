import psutil
import pytest

from fedserve_lab.provenance import this_fedserve
from fedserve_lab.result import SimulationResult
from fedserve_lab.study.attempt import Attempt
from fedserve_lab.study.plan import plan
from fedserve_lab.study.runner import Backlog
from fedserve_lab.study.store import Store
from tests.server.harness import wait_for
from tests.study.helpers import result_of, run_study, start_study, write_study


class Timed:
    """Ends each run at once, claiming a duration that depends on its task."""

    slots = 2

    def attempts(self, runs):
        for run in runs:
            seconds = {"femnist": 10, "cifar10": 100}[run.settings.task]
            yield run, Attempt(result_of(run, [0.5]), seconds)


def test_the_estimate_knows_each_setups_cost_and_survives_a_restart(tmp_path):
    text = 'task = ["femnist", "cifar10"]\nrule = ["fedavg", "krum", "median"]'
    runs, store = plan(write_study(tmp_path, text)).runs, Store(tmp_path)
    backlog = Backlog(runs, store)
    assert backlog.seconds_left(2) is None
    steps = backlog.work(Timed())
    assert [next(steps).seconds_left for _ in range(2)] == [5 * 10 / 2, (2 * 10 + 2 * 100) / 2]
    restarted = Backlog(runs, store)
    assert (len(restarted.runs), restarted.seconds_left(2)) == (4, 110)
    assert [step.seconds_left for step in restarted.work(Timed())][-2:] == [100, 0]


@pytest.mark.heavy
def test_a_users_own_parts_run_a_crash_stops_nothing_and_a_restart_repeats_nothing(tmp_path):
    (gate := tmp_path / "gate").write_text("crash")
    path = write_study(
        tmp_path,
        f"""
        baselines = false
        [[grid]]
        task = "tests.study.plugins:make_task"
        task_params = {{ gate = "{gate}" }}
        rule = "median"
        [[grid]]
        task = "tests.lab.plugins:make_task"
        rule = "tests.lab.plugins:Shortest"
        failure = "tests.lab.plugins:Constant"
        strength = 50
        """,
    )
    out = tmp_path / "out"
    status, output = run_study(path, "--out", out, "--workers", 1)
    assert status == 1
    assert "FAILED: a client process ended with status 9" in output
    assert "status 9" in (out / "report.html").read_text()
    [kept] = out.glob("runs/*/result.json")
    result, written = SimulationResult.load(kept.parent), kept.stat().st_mtime_ns
    assert 50 in [client.score for round_ in result.rounds for client in round_.record.clients]
    assert "1 runs finished, 1 to go" in run_study(path, "--out", out, "--dry-run")[1]

    gate.write_text("open")
    status, output = run_study(path, "--out", out, "--workers", 1)
    assert (status, kept.stat().st_mtime_ns) == (0, written), output
    assert "2 of 2 runs" in (out / "report.html").read_text()
    assert not list(out.glob("runs/*/error.txt"))


@pytest.mark.heavy
def test_a_stopped_study_leaves_no_process_and_no_scratch_files(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    (gate := tmp_path / "gate").write_text("hold")
    text = f'task = "tests.study.plugins:make_task"\ntask_params.gate = "{gate}"\nrule = "fedavg"'
    with start_study(write_study(tmp_path, text), "--out", tmp_path, "--workers", 1) as study:
        wait_for(lambda: list(tmp_path.glob("started-*")))
        children = psutil.Process(study.pid).children(recursive=True)
        study.terminate()
        assert "Traceback" not in study.communicate(timeout=60)[0]
    assert study.returncode != 0
    wait_for(lambda: all(map(has_ended, children)))
    assert not list(scratch.iterdir())


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["quik", "--dry-run"], "did you mean 'quick'"),
        (["quick"], "--out"),
        (["quick", "--out", __file__], "cannot keep results"),
    ],
)
def test_a_bad_command_gets_one_line(arguments, message):
    status, output = run_study(*arguments)
    assert (status, output.count("\n")) == (1, 1)
    assert message in output


def test_results_of_different_versions_are_never_mixed_unannounced(tmp_path):
    text = 'task = "femnist"\nrule = ["fedavg", "krum"]'
    path, store = write_study(tmp_path, text), Store(tmp_path)
    old, new = plan(path).runs
    store.save(old, result_of(old, [0.5]), seconds=1)
    output = " ".join(run_study(path, "--out", tmp_path, "--dry-run")[1].split())
    assert f"(1 by 0.1.0, 1 by {this_fedserve()})" in output
    store.save(new, result_of(new, [0.5]).model_copy(update={"made_by": this_fedserve()}), 1)
    assert "mixes runs" in run_study(path, "--out", tmp_path)[1]
    assert "mixes runs" in (tmp_path / "report.html").read_text()
    assert this_fedserve() in (tmp_path / "runs.csv").read_text()
