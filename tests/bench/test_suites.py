import sys
from dataclasses import replace

import numpy as np
import pytest

from bench.harness import Device, Effort, Form, WrongResult, make_updates, measure
from bench.kernels import KernelSuite
from bench.machine import installed_version
from bench.results import Measurement, Report, Setting, by_setting
from bench.rules import BOUNDS, SIZES, RuleSuite
from fedserve.errors import ConfigError
from fedserve.kernels.cpu import CpuBackend
from fedserve.rules.registry import BUILT_IN, PRE_STEPS
from tests.kernels.processes import run

BRIEF = Effort(seconds=0, patience=60)


def column_sums(rows):
    return rows.sum(axis=0)


def measure_sums(forms, d=50, effort=BRIEF):
    forms = [Form("ours", "fedserve", column_sums), *forms]
    setting = Setting("sum", 4, d, 1)
    return measure(setting, forms, column_sums, make_updates(4, d), Device(CpuBackend()), effort)


@pytest.mark.parametrize(
    "wrong", [lambda x: x.mean(axis=0), lambda x: x.sum(axis=1), lambda x: x[0] * np.nan]
)
def test_a_wrong_form_is_never_timed(wrong):
    with pytest.raises(WrongResult, match="rival"):
        measure_sums([Form("rival", "peer", wrong)])


def test_a_form_that_is_wrong_only_at_full_size_is_caught():
    def wrong_at_the_end(rows):
        return column_sums(rows) * (np.arange(rows.shape[1]) < 599_000)

    with pytest.raises(WrongResult, match="rival"):
        measure_sums([Form("rival", "peer", wrong_at_the_end)], d=600_000)


def test_only_a_clearly_slower_peer_is_scaled_up():
    class CountedClock(Device):
        def seconds(self, call):
            return {np.float32: 1.0, np.float64: 10.0}[call().dtype.type]

    forms = [
        Form("ours", "fedserve", column_sums),
        Form("quick", "peer", column_sums),
        Form("slow", "peer", lambda rows: rows.sum(axis=0, dtype=np.float64)),
    ]
    setting, rows = Setting("sum", 4, 1_000_000, 1), make_updates(4, 1_000_000)
    found = measure(setting, forms, column_sums, rows, CountedClock(CpuBackend()), Effort(0, 5))
    assert [(each.scaled, each.median) for each in found] == [(False, 1), (False, 1), (True, 20)]


def test_targets_compare_with_the_floor_and_the_fastest_peer():
    setting = Setting("median", 10, 1, 1)
    group = [
        Measurement(setting, "fedserve", "fedserve", [2.0]),
        Measurement(setting, "one read", "floor", [1.0]),
        Measurement(setting, "slow", "peer", [90.0]),
        Measurement(setting, "quick", "peer", [40.0]),
    ]
    targets = KernelSuite(1).targets(setting, group)
    assert [(target.value, target.met) for target in targets] == [(2, False), (20, True)]
    assert not list(KernelSuite(1).targets(replace(setting, n=11), group))


def test_every_kernel_runs_beside_its_floor(tmp_path):
    report = KernelSuite(1).run([5, 10], 300, BRIEF)
    groups = by_setting(report.measurements)
    assert len(groups) == 2 * len(KernelSuite(1).jobs)
    assert all({"fedserve", "floor"} <= {each.role for each in group} for group in groups.values())
    assert not report.targets
    report.save(tmp_path / "kernels.json")
    assert Report.load(tmp_path / "kernels.json") == report


def test_bad_choices_are_refused():
    with pytest.raises(ConfigError, match="did you mean 'median'"):
        KernelSuite(1).run([10], 10, BRIEF, ["medain"])
    with pytest.raises(ConfigError, match="at least 3"):
        KernelSuite(1).run([0], 10, BRIEF)


def test_absent_peers_are_named(monkeypatch):
    monkeypatch.setattr("bench.rules.installed_version", lambda package: None)
    report = RuleSuite(1).run([7], 100, BRIEF)
    assert {each.role for each in report.measurements} == {"fedserve", "floor"}
    assert "pip install --no-deps byzfl" in report.notes[0]


def test_the_rules_suite_has_every_rule_and_reaches_every_target(monkeypatch):
    monkeypatch.setattr("bench.rules.installed_version", lambda package: None)
    monkeypatch.setattr("bench.suite.MODEL_SIZE", 300)
    suite = RuleSuite(1)
    assert BUILT_IN.keys() - suite.jobs.keys() == {"ensemble", "guard", "fltrust", "screen-each"}
    assert {f"{step}+median" for step in PRE_STEPS} < suite.jobs.keys()
    assert all(n in SIZES and case in suite.usual_cases(n) for case in BOUNDS for n in BOUNDS[case])
    bounds = {target.name: target.bound for target in suite.run([10, 100], 300, BRIEF).targets}
    assert bounds["krum, n = 100: time against BLAS X @ X.T"] == 0.5
    assert bounds["median, n = 100: time against one read"] == 1.7
    assert bounds["geometric-median, n = 10: time against the median"] == 3
    assert bounds["median of float64, n = 10: time against float32"] == 2.5


@pytest.mark.heavy
def test_rules_agree_with_byzfl_and_flower(tmp_path):
    if not (installed_version("byzfl") and installed_version("flwr")):
        pytest.skip("ByzFL and Flower are not both installed")
    bench = (sys.executable, "-m", "bench")
    table = run(*bench, "rules", "--quick", "-n", "10", "-d", "2000", "--out", tmp_path)
    for title, package in [("ByzFL", "byzfl"), ("Flower", "flwr")]:
        assert f"{title} {installed_version(package)}" in table
    assert (tmp_path / "rules.png").read_bytes().startswith(b"\x89PNG")
    assert "+0%" in run(*bench, "compare", tmp_path / "rules.json", tmp_path / "rules.json")
