"""What the tests of the data loaders share."""

import json

import pooch
import pytest

from fedserve.errors import DataError
from fedserve.tasks.registry import load_task


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(pooch, "os_cache", lambda _: folder)
    return folder


def load(name, place, seed=0, **params):
    task = load_task(name, {"data_dir": place, **params}, seed)
    return task, task.data()


def refusal(name, place, **params):
    with pytest.raises(DataError) as caught:
        load(name, place, **params)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def parameter_count(task):
    return sum(parameter.numel() for parameter in task.model.parameters())


def distinct(examples):
    return {row.tobytes() for row in examples.inputs}


def assert_apart(task, data):
    train, validation, test = map(distinct, (data.train, task.validation, data.test))
    assert not (train & validation or train & test or validation & test)


def write_leaf(path, users):
    """`users` maps each name to its x and y."""
    path.parent.mkdir(parents=True, exist_ok=True)
    document = {
        "users": list(users),
        "num_samples": [len(y) for _, y in users.values()],
        "user_data": {name: {"x": x, "y": y} for name, (x, y) in users.items()},
    }
    path.write_text(json.dumps(document))
    return path
