"""CIFAR-10, and with it the finding, unpacking and caching that all the loaders share."""

import os
import shutil

import numpy as np
import pytest
import torch

from fedserve.tasks import sources
from fedserve.tasks.cache import cached
from tests.tasks.data_checks import (
    assert_apart,
    cache_folder,  # noqa: F401
    distinct,
    load,
    parameter_count,
    refusal,
)


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "unpacked" / "cifar-10-batches-bin"
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for name in [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]:
        records = rng.integers(0, 256, (4, 3073), np.uint8)
        records[:, 0] = [7, 1, 2, 3]
        (folder / name).write_bytes(records.tobytes())
    (folder / "._data_batch_1.bin").write_text("left by macOS")
    return folder


def test_a_record_is_a_label_and_three_planes(folder):
    task, data = load("cifar10", folder)
    record = (folder / "test_batch.bin").read_bytes()
    assert data.test.targets.tolist() == [7, 1, 2, 3]
    assert data.test.inputs[0, 2, 1, 5] == record[1 + 2048 + 32 + 5]
    assert (data.train.size, task.validation.size) == (18, 2)
    assert parameter_count(task) == 1_250_858
    assert task.model(torch.as_tensor(data.test.inputs)).shape == (4, 10)


@pytest.mark.parametrize("kind", ["gztar", "bztar", "xztar", "zip"])
def test_an_archive_reads_like_its_folder(folder, tmp_path, kind):
    archive = shutil.make_archive(tmp_path / "cifar-10-binary", kind, folder.parent)
    assert np.array_equal(
        load("cifar10", archive)[1].train.inputs, load("cifar10", folder)[1].train.inputs
    )


def test_the_default_place_is_the_one_that_the_error_names(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "cifar-10-binary.tar.gz into data/cifar10" in refusal("cifar10", "data")
    shutil.make_archive("data/cifar10/cifar-10-binary", "gztar", folder.parent)
    assert load("cifar10", sources.DEFAULT_FOLDER)[1].test.size == 4


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "data_batch_3.bin is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "not a whole number"),
        (lambda path: path.write_bytes(b"\x0a" * 3073), "label above 9"),
    ],
)
def test_damage_shows_even_after_a_good_load_was_cached(folder, damage, message):
    load("cifar10", folder)
    damage(folder / "data_batch_3.bin")
    assert message in (error := refusal("cifar10", folder))
    assert "https://www.cs.toronto.edu" in error


@pytest.mark.parametrize("cut", [True, False])
def test_a_cut_or_altered_archive_is_refused(folder, tmp_path, cut):
    archive = tmp_path / shutil.make_archive(tmp_path / "cifar-10-binary", "gztar", folder.parent)
    content = bytearray(archive.read_bytes())
    content[len(content) // 2] ^= 1
    archive.write_bytes(content[: len(content) // 2] if cut else content)
    assert "cannot read" in refusal("cifar10", archive)


def test_a_file_past_the_limit_is_refused(folder, monkeypatch):
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 1000)
    assert "larger than the limit" in refusal("cifar10", folder)


def test_the_cache_computes_once_and_mends_a_damaged_entry(cache_folder):  # noqa: F811
    calls = []

    def fetch():
        return cached("kind", "key", lambda: calls.append(1) or {"a": np.arange(1000)})["a"]

    assert fetch().sum() == fetch().sum() == 499_500
    assert len(calls) == 1
    [entry] = cache_folder.rglob("*.npz")
    whole = entry.read_bytes()
    for damaged in b"", whole[:500], whole[:4000] + b"\xff" + whole[4001:]:
        entry.write_bytes(damaged)
        assert fetch().sum() == 499_500
    assert len(calls) == 4
    assert os.listdir(entry.parent) == [entry.name]  # noqa: PTH208


def test_a_cache_that_cannot_be_written_costs_only_time(folder, cache_folder, caplog):  # noqa: F811
    cache_folder.rmdir()
    cache_folder.write_text("a file is in the way")
    assert load("cifar10", folder)[1].test.size == 4
    assert "cannot cache" in caplog.text


def test_the_real_sample(samples):
    task, data = load("cifar10", samples)
    assert (data.train.size, task.validation.size) == (9000, 1000)
    assert np.bincount(data.test.targets).tolist() == [200] * 10
    assert_apart(task, data)
    other, other_data = load("cifar10", samples, seed=1)
    assert distinct(other.validation) != distinct(task.validation)
    assert np.array_equal(other_data.test.inputs, data.test.inputs)
