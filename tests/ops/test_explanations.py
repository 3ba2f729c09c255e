"""What a rule says of each client reaches `status` and the audit export, as plain text."""

import csv
import io
import json
import re

import pytest

from tests.ops.harness import HOSTILE_TEXT, cli, consortium, judged_rounds, scored_task


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    with judged_rounds(tmp_path_factory.mktemp("judged")) as made:
        yield made


def test_status_explains_each_client_and_says_who_is_awaited(group):
    lines = [" ".join(line.split()) for line in cli("status", group.state_dir).splitlines()]
    assert "ALERT in round 2: look at site-2" in lines
    assert "estimated attackers: 1 in the latest round" in lines
    assert any(line.endswith("awaiting site-0, site-1, site-2, site-3") for line in lines)
    header = "CLIENT NOW HEARD ROUND STATUS EXAMPLES WEIGHT STANDING INCIDENTS REASON"
    table = [re.sub(r" training .* ago", "", line) for line in lines[lines.index(header) + 1 :]]
    assert table[0] == "site-2 2 accepted 1 0 excluded 2, last in round 2 far too long"
    assert table[1].startswith("site-3 2 declined trusted 1, last in round 2 =cmd|")
    assert table[2:] == [f"site-{index} 2 accepted 1 0.5 trusted" for index in (0, 1)]


def test_the_explanation_survives_a_restart(tmp_path):
    keys = ("clients", "alert", "estimated_attackers", "validation_score")
    with judged_rounds(tmp_path) as before:
        expected = [before.run_status()[key] for key in keys]
        rule, task = before.run_status()["rule"], scored_task()
    with consortium(tmp_path, 4, enrolled=False, task=task, run={"rule": rule}) as after:
        assert [after.run_status()[key] for key in keys] == expected


def test_the_json_export_is_the_stored_history(group):
    exported = json.loads(cli("audit", group.state_dir))
    assert (exported["version"], exported["run"]) == (1, "default")
    assert exported["rounds"] == [json.loads(record.to_json()) for record in group.server.history()]
    assert json.loads(cli("audit", group.state_dir, "--after", 9))["rounds"] == []


def test_the_csv_export_has_a_row_for_each_client_and_no_formula(group, tmp_path):
    cli("audit", group.state_dir, "--out", tmp_path / "audit.CSV")
    text = (tmp_path / "audit.CSV").read_text()
    rows = list(csv.DictReader(io.StringIO(text)))
    assert len(rows) == len(text.splitlines()) - 1 == 8
    columns = ("round", "client_id", "weight", "standing", "reason", "estimated_attackers", "alert")
    assert [rows[6][column] for column in columns] == [
        *("2", "site-2", "0.0", "excluded", "far too long", "1", "look at site-2")
    ]
    assert rows[7]["reason"].replace("'", "") == HOSTILE_TEXT.replace("\n", "\\n")
    for separator in ",;":
        cells = [cell for row in csv.reader(io.StringIO(text), delimiter=separator) for cell in row]
        assert not [cell for cell in cells if cell.startswith(tuple("=+-@"))]
