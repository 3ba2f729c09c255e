import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import typer
from PIL import Image
from typer.testing import CliRunner

from fedserve.cli import build_app
from fedserve.errors import FedserveError
from fedserve_lab.result import SimulationResult
from fedserve_lab.settings import Settings

TOY = "--task tests.lab.plugins:make_task"


def invoke(arguments, out):
    return CliRunner().invoke(build_app(), [*arguments.split(), "--out", str(out)])


def test_every_setting_is_an_option():
    command = typer.main.get_command(build_app()).commands["simulate"]
    options = {option.name.replace("_param", "_params") for option in command.params}
    assert options - {"out", "workers", "as_json", "control"} == set(Settings.model_fields)


def test_simulate_plants_a_backdoor_and_prints_only_json(tmp_path):
    ran = invoke(
        "simulate --task fashion-mnist-mini --rule multi-krum --rule-param m=4 --f 0 --rounds 3 "
        "--clients-per-round 4 --local-epochs 1 --non-iid 0.4 --attack backdoor --also noise,0.1,2 "
        "--attack-fraction 1 --attack-strength 4 --attack-param poison_share=0.9 "
        "--workers 1 --json",
        tmp_path,
    )
    assert (ran.exit_code, ran.stderr) == (0, "")
    printed, saved = json.loads(ran.stdout), SimulationResult.load(tmp_path)
    assert printed["backdoor_accuracy"] == saved.backdoor_accuracy > 0.9
    assert saved.settings.rule_params == {"m": 4}
    assert saved.settings.also[0].attack_strength == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--rule kurm", "did you mean 'krum'"),
        ("--task mnist", "valid choices: cifar10"),
        ("--attack flip", "unknown attack"),
        ("--rule-param f", "takes KEY=VALUE"),
        ("--also noise,1,2,3", "takes NAME"),
        ("--attack-fraction nan", "attack_fraction"),
        ("--workers 0", "workers must be"),
        (f"{TOY} --rule krum --strict --f 4", "krum"),
    ],
)
def test_mistakes_get_one_line(arguments, message, tmp_path):
    with pytest.raises(FedserveError, match=message) as raised:
        raise invoke(f"simulate {arguments}", tmp_path).exception
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.heavy
def test_no_process_outlives_the_command(stop, tmp_path):
    arguments = f"simulate {TOY} --task-param trouble=hang --rule fedavg --workers 1 --out"
    with subprocess.Popen(
        [sys.executable, "-m", "fedserve", *arguments.split(), tmp_path / "out"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        try:
            assert command.stderr.readline() == "training\n"
            assert len(psutil.Process(command.pid).children()) == 1
            # A terminal sends Ctrl-C to the whole process group.
            (os.killpg if stop == signal.SIGINT else os.kill)(command.pid, stop)
            # The worker shares the pipe, which therefore ends only when the worker does.
            assert "Traceback" not in command.communicate(timeout=60)[1]
        finally:
            command.kill()
    assert command.returncode != 0
    assert stop == signal.SIGKILL or not list(tmp_path.glob("fedserve-*"))


@pytest.mark.heavy
def test_in_the_demo_fedavg_collapses_and_the_ensemble_learns(tmp_path):
    printed = json.loads(invoke("demo --rounds 10 --json", tmp_path).stdout)
    assert printed["fedavg"]["final_accuracy"] < 0.2
    assert printed["ensemble"]["final_accuracy"] > 0.5
    with Image.open(printed["plot"]) as plot:
        assert plot.format == "PNG"
