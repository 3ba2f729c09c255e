"""What the operator sees of a backdoor, and `fedserve inspect`."""

import base64
import csv
import io
import json
import shutil
from urllib.request import urlopen

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from typer.testing import CliRunner

from fedserve.cli import build_app
from fedserve.errors import FedserveError
from fedserve.tensors.files import read_weights
from tests.backdoors.garments import ATTACKERS, TARGET, rates, served
from tests.ops.harness import cli
from tests.ops.test_dashboard import page  # noqa: F401
from tests.server.harness import fedserve_command

TASK = "tests.backdoors.garments:make_task"


def inspect(*arguments):
    result = CliRunner().invoke(
        build_app(), ["inspect", *map(str, arguments)], catch_exceptions=False
    )
    return result.exit_code, result.stdout


def brightest(png):
    pixels = np.asarray(Image.open(io.BytesIO(png)))
    return np.unravel_index(pixels.argmax(), pixels.shape)


@pytest.fixture
def restarted(defended, tmp_path):
    state = shutil.copytree(defended.state, tmp_path / "state")
    with served({"state_dir": state, "http": "127.0.0.1:0"}) as group:
        yield group.server


def test_status_and_metrics_keep_showing_it_after_a_restart(restarted, defended):
    (shown,) = json.loads(cli("status", restarted.state_dir, "--json"))["runs"][0]["backdoors"]
    repairs = [record.number for record in defended.records if record.repaired_classes]
    assert (shown["target"], shown["found_in"], shown["repaired_in"]) == (
        TARGET,
        repairs[0],
        repairs[-1],
    )
    assert (sorted(shown["blamed"]), shown["blamed_count"]) == (list(ATTACKERS), 2)
    assert max(brightest(base64.b64decode(shown["picture"]))) < 2, "the stamp is in that corner"
    text = cli("status", restarted.state_dir)
    assert f"BACKDOOR to class {TARGET}: found in round {repairs[0]}" in text
    assert f"taught by {', '.join(shown['blamed'])}" in text
    with urlopen(f"{restarted.app.status.http}/metrics") as reply:
        assert b'fedserve_backdoors{run="default"} 1.0' in reply.read()


def test_a_rollback_to_before_it_clears_it(defended, tmp_path):
    state = shutil.copytree(defended.state, tmp_path / "state")
    cli("rollback", state, "--round", 1)
    with served({"state_dir": state}):
        assert json.loads(cli("status", state, "--json"))["runs"][0]["backdoors"] == []


def test_the_audit_says_which_rounds_were_repaired(defended):
    rows = csv.DictReader(io.StringIO(cli("audit", defended.state, "--format", "csv")))
    repaired = {(int(row["round"]), row["repaired"]) for row in rows if row["repaired"]}
    expected = {(each.number, str(TARGET)) for each in defended.records if each.repaired_classes}
    assert repaired == expected != set()


@pytest.mark.heavy
@pytest.mark.parametrize("width", [1400, 360])
def test_the_dashboard_shows_the_trigger_and_who_taught_it(restarted, page, width):  # noqa: F811
    page.set_viewport_size({"width": width, "height": 900})
    page.goto(restarted.app.status.http)
    page.expect("#backdoors h2").to_have_text(f"Backdoor to class {TARGET}")
    page.expect("#backdoors img").to_have_js_property("naturalWidth", 14)
    for text in (*ATTACKERS, "Last round with no sign of it"):
        page.expect("#backdoors dl").to_contain_text(text)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.faults == []


def test_inspect_finds_and_repairs_a_kept_model(undefended, tmp_path):
    copy, pictures = tmp_path / "repaired.safetensors", tmp_path / "pictures"
    status, text = inspect(
        undefended.state, "--task", TASK, "--repair", copy, "--pictures", pictures
    )
    assert status == 3 and f"BACKDOOR to class {TARGET}" in text and "WARNING" not in text
    (accuracy, rate), (accuracy_before, _) = rates(read_weights(copy)), rates(undefended.weights)
    assert rate < 0.1 and accuracy > accuracy_before - 0.02
    assert max(brightest((pictures / f"class-{TARGET}.png").read_bytes())) < 2
    assert inspect(tmp_path / "none", "--task", TASK, "--model", copy)[0] == 0


def test_inspect_passes_clean_models_and_writes_nothing(clean, undefended, tmp_path):
    copy = tmp_path / "repaired.pt"
    for place in [clean.state], [undefended.state, "--round", 0]:
        status, text = inspect(*place, "--task", TASK, "--repair", copy)
        assert status == 0 and "no backdoor found" in text and not copy.exists()


def test_inspect_takes_an_export_and_the_task_beside_a_config(undefended, tmp_path):
    cli("export", undefended.state, tmp_path / "model.pt")
    (tmp_path / "mine.py").write_text("from tests.backdoors.garments import make_task\n")
    (tmp_path / "fedserve.toml").write_text('[run]\ntask = "mine:make_task"\n')
    arguments = tmp_path / "fedserve.toml", "--model", tmp_path / "model.pt", "--json"
    done = fedserve_command("inspect", *arguments)
    report = json.loads(done.stdout)
    assert (done.returncode, report["version"], report["repaired"]) == (3, 1, None)
    (found,) = report["backdoors"]
    assert found["target"] == TARGET == np.argmin(report["plainness"])
    assert found["rate"] > 0.8 > 0.2 > found["rate_without"]


def test_inspect_does_not_pass_a_broken_model(clean, tmp_path):
    save_file({**clean.weights, "3.bias": np.full(10, np.nan, "f4")}, tmp_path / "nan.safetensors")
    with pytest.raises(FedserveError, match=r"'3\.bias' holds NaN"):
        inspect(clean.state, "--task", TASK, "--model", tmp_path / "nan.safetensors")


def no_validation():
    from fedserve import Task
    from tests.backdoors.garments import make_task

    return Task(make_task().model)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "names no task; give --task"),
        (["--task", TASK, "--round", 99], "round 99 is not kept"),
        (["--task", TASK, "--run", "other"], "unknown run 'other'"),
        (["--task", TASK, "--round", 1, "--model", "x.pt"], "not both"),
        (["--task", TASK, "--model", "absent.pt"], "cannot read weights absent.pt"),
        (["--task", TASK, "--model", "x.pt", "--repair", "x.pt"], "writes a copy"),
        (["--task", TASK, "--repair", "absent/x.pt"], "a folder that exists"),
        (["--task", "fashion-mnist-mini"], "conv1.bias"),
        (["--task", f"{__name__}:no_validation"], "needs a torch classifier and `validation`"),
    ],
)
def test_inspect_names_what_is_wrong(clean, arguments, cause):
    with pytest.raises(FedserveError, match=cause):
        inspect(clean.state, *arguments)
