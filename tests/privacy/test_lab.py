import csv

import pytest

from bench.privacy.accuracy import Case, score
from fedserve.errors import ConfigError
from fedserve_lab.settings import Settings
from fedserve_lab.simulation import simulate
from tests.server.harness import fedserve_command

SMALL = {"task": "fashion-mnist-mini", "rounds": 2, "clients_per_round": 2, "local_epochs": 1}


def test_privacy_settings_need_a_clip_and_bring_their_own_default_rule():
    assert Settings.parse({"clip": 1, "epsilon": 4}).rule == "screen-each"
    with pytest.raises(ConfigError, match="clip"):
        Settings.parse({"epsilon": 4})


@pytest.mark.heavy
def test_a_private_simulation_repeats_and_says_that_its_noise_is_seeded():
    settings = Settings.parse({**SMALL, "clip": 0.1, "epsilon": 8, "attack": "sign-flip"})
    first, second = (simulate(settings, workers=1) for _ in range(2))
    assert first.rounds[-1].record.model_hash == second.rounds[-1].record.model_hash
    assert first.noise == "seeded" and 0 < first.epsilon <= 8


@pytest.mark.heavy
def test_a_study_varies_epsilon(tmp_path):
    keys = "".join(f"{key} = {value!r}\n" for key, value in SMALL.items())
    (tmp_path / "study.toml").write_text(f"{keys}clip = 0.1\nepsilon = [1, 8]\nbaselines = false\n")
    done = fedserve_command("study", "study.toml", "--out", "out", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    with (tmp_path / "out/runs.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {row["noise"] for row in rows} == {"seeded"}
    assert 0 < min(float(x["epsilon"]) for x in rows) <= 1 < max(float(x["epsilon"]) for x in rows)


@pytest.mark.heavy
def test_screening_undoes_most_of_an_attack_that_ruins_the_private_mean():
    honest, plain, screened = (
        score(Case("friedman", 0, 4, rule, "ipm")) for rule in ("honest", "fedavg", "screen-each")
    )
    assert plain < honest - 15 and screened > honest - 3
