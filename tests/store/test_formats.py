import json
import shutil

import numpy as np
import pytest

from fedserve.store.database import FORMAT_VERSION
from tests.store.make_fixture import FIXTURES, finish_round, serving, summary, values


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_released_format_opens_whole_and_resumes_its_open_round(version, tmp_path):
    state = shutil.copytree(FIXTURES / f"format-{version}", tmp_path / "state")
    expected = json.loads((state / "expected.json").read_text())
    with serving(state) as sites:
        assert summary(state) == expected["stored"]
        record = finish_round(sites)
        model = values(sites.server.weights())
    assert (record.number, record.status) == (6, "committed")
    assert model.keys() == expected["next model"].keys()
    for name, tensor in expected["next model"].items():  # processors differ in the last bits
        np.testing.assert_allclose(model[name], tensor, rtol=1e-5, atol=1e-7, err_msg=name)
