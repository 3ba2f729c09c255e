import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from fedserve.errors import ConfigError
from fedserve.tasks.registry import load_task
from fedserve.tasks.task import Task

HERE = "tests.tasks.test_registry"


def plain():
    return Task({"torch": torch.rand(3).numpy(), "numpy": np.random.rand(3)})


def with_parameters(seed, folder: Path, width: int = 2):
    return Task({}, config={"seed": seed, "folder": folder, "width": width})


def test_initial_weights_depend_on_the_seed_alone():
    first, again, other = (load_task(f"{HERE}:plain", seed=seed).model for seed in (1, 1, 2))
    for name in first:
        assert np.array_equal(first[name], again[name])
        assert not np.array_equal(first[name], other[name])


def test_the_callers_generators_are_left_as_they_were():
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    load_task(f"{HERE}:plain", seed=5)
    assert torch.equal(before[0], torch.get_rng_state())
    assert np.array_equal(before[1], np.random.get_state()[1])


def test_parameters_are_converted_to_their_annotations():
    task = load_task(f"{HERE}:with_parameters", {"folder": "a", "width": "7"}, seed=3)
    assert task.config == {"seed": 3, "folder": Path("a"), "width": 7}


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("fashion_mnist", {}, "did you mean 'fashion-mnist'"),
        (f"{HERE}:with_parameters", {"folder": "a", "widht": 1}, "did you mean 'width'"),
        (f"{HERE}:with_parameters", {"folder": "a", "width": "x"}, "width = 'x': .*integer"),
        (f"{HERE}:with_parameters", {}, "needs the parameter 'folder'"),
        (f"{HERE}:HERE", {}, "must be a function"),
        ("os:getcwd", {}, "returned str"),
        ("fashion-mnist-mini", {"validation_size": 6000}, "from 1 to 5999"),
    ],
)
def test_mistakes_get_a_clear_error(name, params, message):
    with pytest.raises(ConfigError, match=message):
        load_task(name, params)


def test_a_factory_that_is_the_first_to_import_torch_is_seeded_too(tmp_path):
    (tmp_path / "lazy.py").write_text(
        "from fedserve.tasks.task import Task\n"
        "def make():\n    import torch\n    return Task(torch.rand(1).item())\n"
    )
    script = (
        "import sys; from fedserve.tasks.registry import load_task\n"
        "assert 'torch' not in sys.modules\n"
        "assert load_task('lazy:make', seed=4).model == load_task('lazy:make', seed=4).model"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
