import shutil

import pytest

from tests.store.runs import play, stateful


@pytest.fixture(scope="session")
def _four_rounds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("four-rounds")
    with stateful(folder, keep_checkpoints=3) as sites:
        play(sites, 1, 2, 3, 4)
    return folder


@pytest.fixture
def state(_four_rounds, tmp_path):
    """The state directory of a stopped server after four rounds, of which it keeps three."""
    return shutil.copytree(_four_rounds, tmp_path / "state")
