"""The suites of whole rounds, at toy sizes. No test looks at how long anything took."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from bench.harness import WrongResult
from bench.results import Measurement, Report, Setting
from bench.rounds.bare import BareGrpc
from bench.rounds.targets import SIZES, SLOW_LINK, byte_targets, round_targets
from bench.rounds.workload import PERIOD, Workload, add_block, as_model, largest_error, update_block

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these suites read /proc")


def python(*arguments, launcher=()):
    command = [*launcher, sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])


def run_suite(suite, out, *options):
    done = python("-m", "bench", suite, "--quick", "--out", out, *options)
    assert done.returncode == 0, done.stderr
    assert {path.name for path in out.iterdir()} == {f"{suite}.json", f"{suite}.png"}
    return Report.load(out / f"{suite}.json")


def cases(*names):
    return [f"--case={name}" for name in names]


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

    found = round_targets(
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


def test_quantised_rounds_have_targets_on_loopback_and_on_the_slow_link():
    def timed(case, d, form, role, seconds):
        return Measurement(Setting(case, 10, d, 2), form, role, [seconds], cpu_seconds=[seconds])

    slow = f"median, {SLOW_LINK}"
    found = round_targets(
        [
            timed("median", SIZES[0], "fedserve", "fedserve", 5),
            timed("median", SIZES[0], "fedserve, int8", "variant", 3),
            timed("median", SIZES[0], "bare gRPC", "floor", 4),
            timed("median", SIZES[0], "Flower", "peer", 27),
            timed(slow, SIZES[1], "fedserve, int4", "variant", 2),
            timed(slow, SIZES[1], "NVFlare", "peer", 8),
            timed(slow, SIZES[1], "Flower", "peer", 14),
        ]
    )
    assert [(each.value, each.bound, each.met) for each in found][1:] == [
        (1.25, 1.3, True),
        (5.4, 5, True),
        (5.4, 3, True),
        (0.75, 1, True),
        (9, 10, False),
        (7, 6, True),
    ]
    moved = {"fedserve": 60, "fedserve, int8": 15, "fedserve, int4": 10, "Flower": 90}
    assert [(each.value, each.met) for each in byte_targets("", moved)] == [(4, True), (6, False)]


def test_sites_that_differ_within_the_tolerance_fail_the_check():
    class Answering(BareGrpc):
        def _ask(self, message):
            return [(0.0, [1]), (0.0, [2])]

    with pytest.raises(WrongResult, match="different models"):
        Answering(Workload("median", 2, 100)).check()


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
    report = run_suite("rounds", tmp_path, "-n", 5, "-d", 50_000, "--no-nvflare")
    peers = [each.setting.case for each in report.measurements if each.form.startswith("Flower")]
    assert peers == ["fedavg", "median", "krum"]
    assert "fedserve, TLS" in {each.form for each in report.measurements}
    assert ["dashboard" in target.name for target in report.targets] == [True]


@pytest.mark.heavy
def test_nvflare_gives_the_same_model_and_the_relay_counts_its_float16(tmp_path):
    pytest.importorskip("nvflare")
    script = f"""
from pathlib import Path
from bench.rounds.contender import take_turns
from bench.rounds.link import Link
from bench.rounds.peers import Peers, Workload, switch_on_loopback
switch_on_loopback()
workload = Workload("fedavg", 2, 500_000, link=Link(1e9))
_, narrow = Peers(Path({str(tmp_path)!r}), False, True).nvflare(workload, narrow=True)
with narrow:
    take_turns([narrow], 0)
    print(len(narrow.processes(narrow.pid)), narrow.wire_bytes() / (2 * 2 * 500_000))
"""
    done = python("-c", script, launcher=["unshare", "-rn"])
    assert done.returncode == 0, done.stderr
    processes, bytes_a_value = map(float, done.stdout.split())
    assert processes == 2
    assert 2 < bytes_a_value < 3
    assert not list(tmp_path.iterdir())


@pytest.mark.heavy
def test_links_count_the_bytes_that_quantising_saves(tmp_path):
    options = "-n", 3, "-d", 500_000, "--mbit", 400, "--round-trip-ms", 10
    options += "--no-flower", "--no-nvflare", *cases("slow-link", "long-link", "site-memory")
    report = run_suite("rounds", tmp_path, *options)
    fewer, shares, memory = (
        [each.value for each in report.targets if word in each.name]
        for word in ("fewer bytes", "share", "site's peak")
    )
    assert 3 < fewer[0] < 4 < fewer[1] < 8
    assert [0 < share < 100 for share in shares] == [True] * 2
    assert [models > 1 for models in memory] == [True] * 3


@pytest.mark.heavy
def test_the_default_rules_train_and_only_guard_validates(tmp_path):
    report = run_suite("rounds", tmp_path, "-n", 3, *cases("defaults"))
    validated = {each.setting.case: each.phases["validation"] > 0 for each in report.measurements}
    assert validated == {"guard": True, "screened-mean": False}


@pytest.mark.heavy
@pytest.mark.parametrize(
    "contender",
    [
        'Narrow(Workload("median", 5, 20_000), folder, "int4", {"rule": "krum"})',
        'Training(3, folder, {"optimizer.learning_rate": 0.9}, personal_head=True, quick=True)',
    ],
)
def test_the_looser_checks_still_see_a_wrong_step(contender, tmp_path):
    script = f"""
from pathlib import Path
from bench.rounds.ours import Narrow, Workload
from bench.rounds.training import Training
folder = Path({str(tmp_path)!r})
with {contender}:
    pass
"""
    assert "gave a wrong" in python("-c", script).stderr


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_every_scale_case_runs_at_two_sizes(tmp_path):
    report = run_suite("scale", tmp_path, "--shrink", 100)
    cases = [setting.case for setting in dict.fromkeys(m.setting for m in report.measurements)]
    expected = ["uploading", "connected", "huge", "spill", "bfloat16", "shards", "shards"]
    assert cases[::2] == cases[1::2] == expected
    traffic = [target.value for target in report.targets if "traffic" in target.name]
    assert len(traffic) == 2 and all(0.5 < ratio < 1.02 for ratio in traffic)
    assert [target.value for target in report.targets if "bytes" in target.name] == [0.5, 0.5]
