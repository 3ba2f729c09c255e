from types import SimpleNamespace

import pytest

from tests.backdoors.garments import play, served

ROUNDS = 24


def _run(folder, attackers=None, **run):
    with served({"state_dir": folder / "state"}, keep_checkpoints=ROUNDS + 1, **run) as group:
        given = {} if attackers is None else {"attackers": attackers}
        records = [play(group, **given) for _ in range(ROUNDS)]
        return SimpleNamespace(
            state=folder / "state", records=records, weights=group.server.weights()
        )


@pytest.fixture(scope="session")
def defended(tmp_path_factory):
    return _run(tmp_path_factory.mktemp("defended"))


@pytest.fixture(scope="session")
def undefended(tmp_path_factory):
    return _run(tmp_path_factory.mktemp("undefended"), rule_params={"backdoors": False})


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    return _run(tmp_path_factory.mktemp("clean"), attackers=())
