import gzip
import hashlib
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from fedserve.errors import DataError
from fedserve.seeding import seeded
from fedserve.tasks import fashion_mnist_files as files
from fedserve.tasks.registry import load_task

IMAGES, LABELS = "t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"


@pytest.fixture(scope="module")
def task():
    return load_task("fashion-mnist-mini")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(files.MINI_FOLDER, tmp_path / "data")


def test_validation_training_and_test_data_do_not_overlap(task):
    data = task.data()
    parts = task.validation.inputs, data.train.inputs, data.test.inputs
    assert [len(part) for part in parts] == [500, 5500, 1000]
    assert len({image.tobytes() for part in parts for image in part}) == 7000


def test_the_model_computes_the_textbook_network(task):
    model = task.model.eval()
    assert sum(parameter.numel() for parameter in model.parameters()) == 34_826
    stages = [model.conv1, nn.ReLU(), nn.MaxPool2d(2), model.conv2, nn.ReLU(), nn.MaxPool2d(2)]
    pixels = torch.as_tensor(task.validation.inputs[:20])
    features = nn.Sequential(*stages)(pixels / 255).permute(0, 2, 3, 1).flatten(1)
    torch.testing.assert_close(model(pixels), model.dense(features))


def test_dropout_zeroes_half_and_doubles_the_rest(task):
    seen, pixels = [], torch.as_tensor(task.validation.inputs[:100])
    with task.model.dense.register_forward_pre_hook(lambda _, x: seen.append(x[0])), seeded(0):
        task.model.eval()(pixels)
        task.model.train()(pixels)
    factors = (seen[1] / seen[0]).detach()
    assert set(factors[seen[0] > 0].tolist()) == {0, 2}
    for byte_of_draw in range(8):
        assert factors[:, byte_of_draw::8].nanmean() == pytest.approx(1, abs=0.05)


def test_unpacked_files_read_the_same(folder):
    for name in (IMAGES, LABELS):
        (folder / name).with_suffix("").write_bytes(gzip.decompress((folder / name).read_bytes()))
        (folder / name).unlink()
    found, expected = files.read_split(folder, "t10k"), files.read_split(files.MINI_FOLDER, "t10k")
    assert all(map(np.array_equal, found, expected))


@pytest.mark.parametrize(
    "damage",
    [
        lambda packed: packed[:-2000],
        lambda packed: packed[:9000] + bytes([packed[9000] ^ 1]) + packed[9001:],
        lambda packed: b"<html>Not found</html>",
        lambda packed: b"",
        lambda packed: gzip.compress(gzip.decompress(packed)[:-1], 1),
        lambda packed: (files.MINI_FOLDER / LABELS).read_bytes(),
        lambda packed: (files.MINI_FOLDER / "train-images-idx3-ubyte.gz").read_bytes(),
    ],
)
def test_damaged_files_say_what_to_fetch(folder, damage):
    (folder / IMAGES).write_bytes(damage((folder / IMAGES).read_bytes()))
    with pytest.raises(DataError, match=r"t10k.*put the four"):
        files.read_split(folder, "t10k")


def test_a_named_folder_is_never_replaced_by_another_source(tmp_path):
    with pytest.raises(DataError, match=r"train-images-idx3-ubyte.gz is missing"):
        load_task("fashion-mnist", {"data_dir": tmp_path})


def test_downloads_are_checked_and_kept(folder, tmp_path, monkeypatch):
    checksums = {
        name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in files.SHA256
    }
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("pooch.os_cache", lambda _: tmp_path / "cache")
        monkeypatch.setattr(files, "URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(files, "DEBIAN_FOLDER", tmp_path / "absent")
        try:
            with pytest.raises(DataError, match="wrong checksum"):
                files.find_folder(None)
            monkeypatch.setattr(files, "SHA256", checksums)
            files.find_folder(None)
            shutil.rmtree(folder)
            assert files.read_split(files.find_folder(None), "train").size == 6000
        finally:
            server.shutdown()


@pytest.mark.heavy
@pytest.mark.skipif(not files.DEBIAN_FOLDER.is_dir(), reason="needs dataset-fashion-mnist")
def test_the_script_cuts_the_packaged_sample_from_the_full_set(tmp_path):
    script = Path(__file__).parents[2] / "scripts/cut_fashion_mnist_mini.py"
    subprocess.run([sys.executable, script, files.DEBIAN_FOLDER, tmp_path], check=True)
    for split in ("train", "t10k"):
        cut, packaged = (
            files.read_split(folder, split) for folder in (tmp_path, files.MINI_FOLDER)
        )
        assert all(map(np.array_equal, cut, packaged))
