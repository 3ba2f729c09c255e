import shutil
import sys
from itertools import product

import cloudpickle
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from fedserve.tasks import vgg16
from fedserve.tasks.image_sites_files import ImageFile, read_pixels
from tests.tasks.data_checks import (
    assert_apart,
    cache_folder,  # noqa: F401
    load,
    parameter_count,
    refusal,
)


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


@pytest.fixture(scope="module")
def trunk():
    """VGG16's convolutions as torchvision and timm number them, with random weights."""
    torch.manual_seed(0)
    layers, inputs = [], 3
    for width, depth in (64, 2), (128, 2), (256, 3), (512, 3), (512, 3):
        for _ in range(depth):
            layers += [torch.nn.Conv2d(inputs, width, 3, padding=1), torch.nn.ReLU()]
            torch.nn.init.kaiming_uniform_(layers[-2].weight)
            inputs = width
        layers.append(torch.nn.MaxPool2d(2))
    return torch.nn.Sequential(*layers)


@pytest.fixture(scope="module")
def weights(trunk, tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "model.safetensors"
    save_file(trunk.state_dict(prefix="features."), path)
    return path


@pytest.fixture
def sites(tmp_path):
    """Each patient has two images, whose first pixel is the patient's number."""
    rng = np.random.default_rng(0)
    folders = product(["north", "south"], ["ill", "well"], range(5))
    for patient, (site, label, _) in enumerate(folders):
        for image in "ab":
            pixels = rng.integers(0, 256, (32, 32, 3), np.uint8)
            pixels[0, 0] = patient
            label = label.upper() if site == "south" else label
            save(tmp_path / site / label / f"p{patient}" / f"{image}.png", pixels)
    (tmp_path / "north" / "Thumbs.db").write_text("no image")
    return tmp_path


def test_sites_are_clients_and_no_patient_crosses_a_split(sites, weights):
    shutil.copy(sites / "north/ill/p0/a.png", sites / "south/ILL/copy.png")
    task, data = load("image-sites", sites, weights=weights, image_size=32)
    assert (list(data.groups), data.classes, task.clients_per_round) == (["north", "south"], 2, 2)
    parts = data.train, task.validation, data.test
    assert [part.size for part in parts] == [30, 2, 8]
    assert sum(len(set(part.inputs[:, 0, 0, 0])) for part in parts) == 20
    assert np.array_equal(data.train.targets, data.train.inputs[:, 0, 0, 0] // 5 % 2)
    assert_apart(task, data)


def test_only_the_head_is_exchanged(sites, weights):
    task, _ = load("image-sites", sites, weights=weights)
    assert sum(tensor.numel() for tensor in task.model.state_dict().values()) == 16_778_754
    assert parameter_count(task) == 16_778_754
    assert len(cloudpickle.dumps(task.model.trunk)) < 1000


def test_features_match_the_plain_network_and_are_computed_once(trunk, weights, monkeypatch):
    images = torch.randint(0, 256, (2, 3, 64, 64), dtype=torch.uint8)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    features = vgg16.Vgg16(weights).features(images)
    expected = trunk((images / 255 - mean) / deviation).flatten(1)
    torch.testing.assert_close(features, expected, atol=1e-4, rtol=1e-4)
    monkeypatch.delattr(vgg16.Vgg16, "_compute")
    assert torch.equal(vgg16.Vgg16(weights).features(images.flip(0)), features.flip(0))


def test_a_16_bit_scan_keeps_its_shades(tmp_path):
    save(tmp_path / "scan.png", np.array([[0, 1000], [3000, 4000]], np.uint16))
    pixels = read_pixels([ImageFile(tmp_path / "scan.png", "", "", "")], side=2)
    assert pixels[0].tolist() == [[[0, 64], [191, 255]]] * 3


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "north/ill/p0/a.png").write_text("no PNG"), "p0/a.png"),
        (lambda f: shutil.copy(f / "north/ill/p0/a.png", f / "north"), "not in a site's class"),
        (lambda f: shutil.copy(f / "north/ill/p0/a.png", f / "north/well"), "in two classes"),
        (shutil.rmtree, "SITE/CLASS/IMAGE"),
    ],
)
def test_bad_folders_are_refused(sites, weights, damage, message):
    damage(sites)
    assert message in refusal("image-sites", sites, weights=weights, image_size=32)


def test_missing_weights_say_what_to_fetch(sites, monkeypatch):
    save_file({"other": torch.zeros(1)}, sites / "other.safetensors")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    for weights in None, sites / "absent", sites / "other.safetensors", sites / "north/Thumbs.db":
        assert "timm/vgg16.tv_in1k" in refusal("image-sites", sites, weights=weights)


@pytest.mark.heavy
def test_the_pretrained_network_tells_ships_from_frogs(samples, tmp_path):
    _, cifar = load("cifar10", samples)
    for label, name in (6, "frog"), (8, "ship"):
        for index, pixels in enumerate(cifar.train.inputs[cifar.train.targets == label][:60]):
            save(tmp_path / f"site{index % 3}" / name / f"{index}.png", pixels.transpose(1, 2, 0))
    task, data = load("image-sites", tmp_path, image_size=64)
    torch.manual_seed(0)
    task.train(task.model, *data.train, {**task.config, "local_epochs": 20})
    predicted = task.model(torch.as_tensor(data.test.inputs)).argmax(1).numpy()
    assert (predicted == data.test.targets).mean() > 0.85
