import csv
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from PIL import Image

from fedserve_lab.study.analysis import ranking
from fedserve_lab.study.report import write_report
from tests.study.helpers import filled, result_of

STUDY = """
    title = "<script>alert(1)</script> $x^$"
    rule = ["fedavg", "median", "ensemble", "oracle"]
    failure = ["sign-flip", "backdoor"]
    seed = [0, 1, 2, 3]
"""
FINALS = {
    "none": {"fedavg": 0.8},
    "sign-flip": {"fedavg": 0.1, "median": 0.4, "ensemble": 0.6, "oracle": 0.8},
    "backdoor": {"fedavg": 0.7, "median": 0.7, "ensemble": 0.69, "oracle": 0.8},
}


def result(run):
    attack, rule = run.settings.attack, run.settings.rule
    final = FINALS[attack][rule] + 0.002 * run.settings.seed
    chosen = ["krum"] * 7 + ["=SUM(A1)"] * 3 if rule == "ensemble" else None
    return result_of(run, [final] * 10, 0.25 if attack == "backdoor" else None, chosen)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    return folder, write_report(*filled(folder, STUDY, result))


def rows(folder, name, **wanted):
    with (folder / f"{name}.csv").open(newline="") as file:
        return [row for row in csv.DictReader(file) if wanted.items() <= row.items()]


def test_top_ranks_share_ties_and_leave_out_the_oracle_and_added_baselines(report):
    ranks = {rank.rule: rank for rank in ranking(report[1])}
    assert {rule: rank[1:4] for rule, rank in ranks.items()} == {
        "oracle": (2, 0, 0),
        "ensemble": (2, 1, 1),
        "median": (2, 1, 0),
        "fedavg": (2, 1, 0),
    }
    assert list(ranks) == ["oracle", "ensemble", "median", "fedavg"]
    assert ranks["fedavg"].attack_success == 0.5
    assert ranks["fedavg"].composite == pytest.approx((0 + 75 * 0.703 / 0.803 + 25) / 2, abs=0.01)


def test_mann_whitney(report):
    [apart] = rows(
        report[0], "comparisons", failure="sign-flip 30%", rule="ensemble", other_rule="median"
    )
    assert (float(apart["u"]), float(apart["p"])) == (16, pytest.approx(2 / 70))
    [equal] = rows(report[0], "comparisons", rule="fedavg", other_rule="median")
    assert float(equal["p"]) == 1


def test_csv_files_are_tidy(report):
    folder = report[0]
    assert (len(rows(folder, "runs")), len(rows(folder, "rounds"))) == (36, 360)
    [run] = rows(folder, "runs", rule="median", attack="sign-flip", seed="3")
    assert float(run["degradation"]) == pytest.approx(0.4 / 0.806)  # against its own seed's ideal
    assert run["backdoor_accuracy"] == ""
    [summary] = rows(folder, "summary", rule="median", attack="backdoor")
    assert float(summary["final_accuracy"]) == pytest.approx(0.703)
    assert (summary["seeds"], summary["backdoor_accuracy"]) == ("4", "0.25")
    assert len(rows(folder, "rounds", chosen="'=SUM(A1)")) == 24


def test_the_page_is_self_contained_and_names_stay_text(report):
    page = (report[0] / "report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)" in page
    assert page.count("src=") == page.count('src="data:image/png') == 3
    for expected in "60.3*", "krum 70%", "Backdoor accuracy", "36 of 36 runs":
        assert expected in page


def test_a_study_with_failed_and_missing_runs_is_reported_as_such(tmp_path):
    study, store = filled(tmp_path, 'rule = "median"\nfailure = "sign-flip"', result)
    baseline, run = study.runs
    (tmp_path / "runs" / baseline.id / "curves.json").write_text('{"version": 1, "cla')
    store.save_error(baseline, "no <data>\n\nTraceback")
    write_report(study, store)
    page = (tmp_path / "report.html").read_text()
    assert "1 of 2 runs" in page
    assert "no &lt;data&gt;" in page
    assert [(row["run"], row["composite"]) for row in rows(tmp_path, "runs")] == [(run.id, "")]
    shutil.rmtree(tmp_path / "runs")
    assert write_report(study, store) == []
    assert rows(tmp_path, "runs") == []


@pytest.mark.heavy
def test_a_browser_draws_the_curves(report, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        f"--user-data-dir={tmp_path / 'profile'}",
        f"--screenshot={tmp_path / 'page.png'}",
        "--window-size=1200,2400",
    ]
    page = (report[0] / "report.html").as_uri()
    subprocess.run([chromium, *flags, page], check=True, capture_output=True, timeout=200)
    with Image.open(tmp_path / "page.png") as picture:
        red, green, blue = np.asarray(picture.convert("RGB"), int).transpose(2, 0, 1)
    # The ensemble's flat curves; its swatches in one row of the page are a tenth as wide.
    assert ((green > red + 40) & (green > blue + 40)).sum(axis=1).max() > 250


@pytest.mark.parametrize(
    ("classes", "best", "ruined"), [(10, 0.8, 0.3), (2, 0.8, 0.55), (2, 0.5, 0.5), (None, -0.2, -9)]
)
def test_the_heat_map_has_a_key_and_a_ruined_model_is_red(tmp_path, classes, best, ruined):
    def outcome(run):
        final = (
            ruined if (run.settings.rule, run.settings.attack) == ("fedavg", "sign-flip") else best
        )
        return result_of(run, [final] * 10).model_copy(update={"classes": classes})

    write_report(*filled(tmp_path, 'rule = ["fedavg", "median"]\nfailure = "sign-flip"', outcome))
    page = (tmp_path / "report.html").read_text()
    cells = {
        float(x): shade
        for shade, x in re.findall(r'background: (#\w+)"[^>]*>\s*<span>([-\d.]+)', page)
    }
    key = re.findall(r"#\w+", re.search(r'class="note key">the best .*', page)[0])
    red, _, blue = to_rgb(key[-1])
    assert cells[round(100 * ruined)] == key[-1] and red > 2 * blue
    assert cells[round(100 * best)] == key[0] or best == ruined
