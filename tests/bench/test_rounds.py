"""The suites of whole rounds, at toy sizes. No test looks at how long anything took."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from bench.results import Measurement, Report, Setting
from bench.rounds.suite import SIZES, targets
from bench.rounds.workload import PERIOD, add_block, as_model, largest_error, update_block

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these suites read /proc")


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])


def run_suite(suite, out, *options):
    done = python("-m", "bench", suite, "--quick", "--out", out, *options)
    assert done.returncode == 0, done.stderr
    assert {path.name for path in out.iterdir()} == {f"{suite}.json", f"{suite}.png"}
    return Report.load(out / f"{suite}.json")


@pytest.mark.parametrize("d", [100, PERIOD, 7 * PERIOD + 5])
def test_the_check_sees_every_value_of_every_tensor(d):
    flat, block = np.zeros(d, np.float32), update_block(0)
    tensors = as_model(flat, 3).values()
    add_block(tensors, block)
    assert np.array_equal(flat, np.resize(block, d))
    assert largest_error(tensors, block) == 0
    for column, change in [(0, 1), (d // 2, -1), (d - 1, np.nan)]:
        flat[column] += change
        assert not largest_error(tensors, block) < 0.9
        flat[column] = block[column % PERIOD]


def test_a_server_that_computes_something_else_is_never_timed(tmp_path):
    script = f"""
from pathlib import Path
from bench.rounds.ours import Fedserve, Workload
with Fedserve(Workload("median", 3, 1000), Path({str(tmp_path)!r}), run={{"rule": "fedavg"}}):
    print("ready to be timed")
"""
    done = python("-c", script)
    assert "WrongResult: fedserve gave a wrong model" in done.stderr
    assert not done.stdout
    assert not list(tmp_path.iterdir())


def test_targets_compare_with_the_floor_the_peer_and_fedavg():
    def timed(case, role, wall, cpu):
        setting = Setting(case, 10, SIZES[1], 2)
        return Measurement(setting, role, role, [wall], extra_bytes=700e6, cpu_seconds=[cpu])

    found = targets(
        [
            timed("fedavg", "fedserve", 8, 5),
            timed("krum", "fedserve", 10, 4),
            timed("krum", "floor", 7, 1),
            timed("krum", "peer", 20, 24),
        ]
    )
    assert [(each.name.partition(": ")[2], each.value, each.bound, each.met) for each in found] == [
        ("peak memory above idle", 700, 760, True),
        ("CPU against floor", 4, 2, False),
        ("less CPU than peer", 6, 5, True),
        ("less wall time than peer", 2, 3, False),
        ("wall time against fedavg", 1.25, 1.15, False),
        ("CPU against fedavg", 0.8, 1.15, True),
    ]


def test_rounds_run_beside_the_floor_and_can_be_compared(tmp_path):
    report = run_suite("rounds", tmp_path, "-n", 5, "-d", 200_000, "--case", "krum", "--no-flower")
    ours, floor = report.measurements
    assert (ours.form, floor.form) == ("fedserve", "bare gRPC")
    assert len(ours.seconds) == len(ours.cpu_seconds) >= 3
    assert list(ours.phases) == ["download", "ingest", "rule", "validation", "commit"]
    compared = python("-m", "bench", "compare", *[tmp_path / "rounds.json"] * 2)
    assert compared.stdout.count("server CPU") == 2


@pytest.mark.parametrize("suite", ["rounds", "scale"])
def test_an_unknown_case_is_refused(suite, tmp_path):
    done = python("-m", "bench", suite, "--case", "nothing", "--out", tmp_path)
    assert done.returncode == 1
    assert done.stderr.startswith("error: unknown case 'nothing'")


@pytest.mark.heavy
def test_flower_and_tls_give_the_same_models(tmp_path):
    pytest.importorskip("flwr")
    report = run_suite("rounds", tmp_path, "-n", 5, "-d", 50_000)
    peers = [each.setting.case for each in report.measurements if each.form.startswith("Flower")]
    assert peers == ["fedavg", "median", "krum"]
    assert "fedserve, TLS" in {each.form for each in report.measurements}
    assert ["dashboard" in target.name for target in report.targets] == [True]


@pytest.mark.heavy
def test_every_scale_case_runs_at_two_sizes(tmp_path):
    report = run_suite("scale", tmp_path, "--shrink", 100)
    cases = [setting.case for setting in dict.fromkeys(m.setting for m in report.measurements)]
    assert cases[::2] == cases[1::2] == ["uploading", "connected", "huge", "spill", "bfloat16"]
    assert [target.value for target in report.targets if "bytes" in target.name] == [0.5, 0.5]
