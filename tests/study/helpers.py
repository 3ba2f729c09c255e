"""Study files, and stores filled with curves that a test chooses."""

import subprocess
import sys
from pathlib import Path

from fedserve.history import RoundRecord
from fedserve_lab.result import RoundResult, SimulationResult
from fedserve_lab.study.plan import plan
from fedserve_lab.study.store import Store

ROOT = Path(__file__).parents[2]


def write_study(folder, text):
    path = folder / "study.toml"
    path.write_text(text, encoding="utf-8")
    return path


def result_of(run, curve, backdoor=None, chosen=None):
    rounds = [
        RoundResult(
            record=RoundRecord(index + 1, "committed", run.settings.rule, 0, 0, name),
            attackers=[],
            accuracy=accuracy,
            backdoor_accuracy=backdoor,
        )
        for index, (accuracy, name) in enumerate(
            zip(curve, chosen or [None] * len(curve), strict=True)
        )
    ]
    return SimulationResult(
        settings=run.settings,
        final_accuracy=curve[-1],
        classes=10,
        client_sizes={},
        affected=[],
        seconds={},
        rounds=rounds,
    )


def filled(folder, text, result):
    """`result(run)` gives each run's outcome."""
    study, store = plan(write_study(folder, text)), Store(folder)
    for run in study.runs:
        store.save(run, result(run), seconds=1)
    return study, store


def start_study(*arguments):
    command = [sys.executable, "-m", "fedserve", "study", *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def run_study(*arguments):
    process = start_study(*arguments)
    output = process.communicate()[0]
    return process.returncode, output
