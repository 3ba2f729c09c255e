"""The benchmark and the one command, as far as they go without a card."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from bench import gpu as gpu_bench
from bench import gpu_rounds, gpu_tiles
from bench.harness import Effort
from bench.results import Measurement, Report, Setting
from fedserve.errors import DeviceError
from fedserve.kernels.cuda import checked_backend
from fedserve.kernels.cuda.backend import CudaBackend

SCRIPT = Path(__file__).parents[2] / "scripts/gpu_check.py"


def test_every_form_of_the_benchmark_runs_and_is_right(gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_bench, "TARGET_BYTES", 20_000)
    suite = gpu_bench.GpuSuite(checked_backend(1))
    report = suite.run_at(20_000, Effort(seconds=0), tmp_path / "gpu.json")
    assert Report.load(tmp_path / "gpu.json") == report
    forms = {each.form for each in report.measurements}
    assert {"fedserve", "a copy", "torch.sort", "torch.cdist", "cupy.sort"} <= forms
    assert gpu_bench.KERNELS_ALONE in forms
    assert len(report.targets) == 2 * 3 * 2 + 2 * 3
    assert suite.run([10], 100, Effort(seconds=0), ["median"]).targets == []


def test_a_benchmark_that_is_cut_short_keeps_what_it_has_measured(gpu, tmp_path):
    suite, out = gpu_bench.GpuSuite(checked_backend(1)), tmp_path / "gpu.json"
    gpu.fail_at = "network_means<32"
    with pytest.raises(DeviceError):
        suite.run_at(20_000, Effort(seconds=0), out)
    assert {each.setting.n for each in Report.load(out).measurements} == {10}


def test_whole_rounds_are_timed_on_each_back_end(gpu, monkeypatch):
    monkeypatch.setattr(gpu_rounds, "MODELS", {"tiny": lambda: gpu_rounds.dense(2)})
    monkeypatch.setattr(gpu_rounds, "VALIDATION", 64)
    card = checked_backend(0)
    monkeypatch.setattr(card, "name", "cpu")  # where torch keeps the emulated card's tensors
    measurements = list(gpu_rounds.measure_rounds(card, rounds=1))
    assert [(each.setting.case, each.role) for each in measurements] == [
        (f"{rule} round, tiny", role)
        for rule in ("ensemble", "guard")
        for role in ("fedserve", "variant")
    ]
    assert all(len(each.seconds) == 1 for each in measurements) and gpu.launched


def test_tiles_are_timed_beside_the_card_the_cpu_and_a_copy(gpu):
    measurements = list(gpu_tiles.measure_tiles(checked_backend(0), 3, 500))
    assert [each.role for each in measurements] == ["floor", "variant", "variant", "fedserve"] * 2


def test_bandwidth_counts_the_bytes_that_each_side_moves(gpu):
    setting = Setting("median", 10, 25_000_000, 1, "cuda:0")
    group = [
        Measurement(setting, "fedserve", "fedserve", [1.1]),
        Measurement(setting, "a copy", "floor", [1.0]),
    ]
    (target,) = gpu_bench.GpuSuite(CudaBackend(gpu, 0)).targets(setting, group)
    assert target.value == pytest.approx(50) and not target.met


def test_without_a_gpu_the_command_says_so_and_fails(tmp_path):
    out = tmp_path / "new" / "check.json"
    done = subprocess.run(
        [sys.executable, SCRIPT, "--out", out],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "needs an NVIDIA GPU" in done.stdout
    report = json.loads(out.read_bytes())
    assert not report["passed"] and list(report["steps"]) == ["gpu"]


def test_a_step_that_fails_or_hangs_is_recorded(tmp_path):
    check = runpy.run_path(str(SCRIPT))["Check"](tmp_path)
    assert not check.run("fails", 60, sys.executable, "-c", "raise SystemExit('why')")
    assert not check.run("hangs", 0.2, "sh", "-c", "sleep 600 | cat")
    assert (check.steps["fails"]["status"], check.steps["fails"]["output"]) == ("failed", "why")
    assert check.steps["hangs"]["status"] == "timed out"
