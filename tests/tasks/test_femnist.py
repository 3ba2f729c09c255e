import numpy as np
import pytest
import torch

from tests.tasks.data_checks import (
    assert_apart,
    cache_folder,  # noqa: F401
    load,
    parameter_count,
    refusal,
    write_leaf,
)


def writer(label, shades):
    """White images, but for one pixel in row 1, column 2."""
    return [[1.0] * 30 + [shade / 255] + [1.0] * 753 for shade in shades], [label] * len(shades)


def test_writers_span_files_and_only_leafs_last_stage_is_read(tmp_path):
    write_leaf(tmp_path / "data/train/a.json", {"f1": writer(61, range(6))})
    write_leaf(
        tmp_path / "data/train/b.json", {"f1": writer(61, [6, 55]), "f2": writer(3, [7, 8, 9])}
    )
    write_leaf(tmp_path / "data/test/a.json", {"f1": writer(61, [55])})
    write_leaf(tmp_path / "data/all_data/all_data_0.json", {"f1": writer(61, [55, *range(7)])})
    task, data = load("femnist", tmp_path)
    assert (data.train.size, task.validation.size, data.test.size) == (9, 1, 1)
    labels = {name: set(data.train.targets[rows]) for name, rows in data.groups.items()}
    assert labels == {"f1": {61}, "f2": {3}}
    assert data.test.inputs[0, 0, 1, 2] == data.test.inputs.sum() == 200  # ink is bright
    assert_apart(task, data)
    assert parameter_count(task) == 6_603_710
    assert task.model(torch.as_tensor(data.test.inputs)).shape == (1, 62)


def test_undivided_data_gives_a_tenth_of_each_writer_to_the_test_set(tmp_path):
    users = {"f1": writer(0, range(20)), "f2": writer(1, range(20, 30))}
    task, data = load("femnist", write_leaf(tmp_path / "all_data.json", users))
    assert data.test.targets.tolist() == [0, 0, 1]
    assert_apart(task, data)


@pytest.mark.parametrize(
    ("user", "message"),
    [
        (([[0.5] * 783], [1]), "not 784 numbers"),
        (([[255] * 784], [1]), "from 0 to 1"),
        (([[float("nan")] * 784], [1]), "from 0 to 1"),
        (([[0.5] * 784], [62]), "label 62"),
        (([[0.5] * 784], [1, 2]), "should have 2 of both"),
    ],
)
def test_a_bad_writer_is_named(tmp_path, user, message):
    error = refusal("femnist", write_leaf(tmp_path / "a.json", {"f9": user}))
    assert message in error
    assert "'f9'" in error


@pytest.mark.parametrize("text", ["", '{"users": ["a"', "[]", '{"users": ["a"], "user_data": {}}'])
def test_other_json_is_refused(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    assert "a.json is not" in refusal("femnist", tmp_path)


@pytest.mark.heavy
def test_the_real_sample(samples):
    task, data = load("femnist", samples)
    assert data.train.size + task.validation.size + data.test.size == 31_482 - 207  # copies
    assert len(data.groups) == 207
    assert sorted(np.concatenate(list(data.groups.values()))) == list(range(data.train.size))
    assert len(set(data.train.targets)) == 62
    assert_apart(task, data)
