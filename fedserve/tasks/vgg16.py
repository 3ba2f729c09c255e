"""The frozen ImageNet convolutions of VGG16 (Simonyan and Zisserman, 2015)."""

from functools import cache
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch.nn import functional

from fedserve.errors import DataError
from fedserve.tasks.cache import Arrays, cached

REPOSITORY = "timm/vgg16.tv_in1k"
CHANNELS = 512
STRIDE = 32

# Each block's convolutions, by their number in the weights file, and their width.
_BLOCKS = {(0, 2): 64, (5, 7): 128, (10, 12, 14): 256, (17, 19, 21): 512, (24, 26, 28): 512}
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_REMEDY = (
    f"fetch model.safetensors from https://huggingface.co/{REPOSITORY} "
    "and name it as the task parameter weights"
)


def download() -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise DataError(f"install fedserve's `hub` extra, or {_REMEDY}") from None
    try:
        return Path(hf_hub_download(REPOSITORY, "model.safetensors"))
    except Exception as error:  # the hub's HTTP client, and so its errors, differ by version
        raise DataError(f"cannot download VGG16 ({type(error).__name__}); {_REMEDY}") from error


class Vgg16:
    """No torch Module: a model that holds one neither trains nor exchanges these weights."""

    def __init__(self, weights: Path) -> None:
        self._path = weights.expanduser().absolute()
        self._digest = xxhash.xxh3_128_hexdigest(
            b"".join(tensor.numpy().tobytes() for tensor in _read(self._path).values())
        )

    def features(self, images: torch.Tensor) -> torch.Tensor:
        """Flat features of RGB images from 0 to 255. Each distinct image is computed only once."""
        return torch.stack([self._remembered(image) for image in images.cpu()]).to(images.device)

    def _remembered(self, image: torch.Tensor) -> torch.Tensor:
        key = xxhash.xxh3_128(f"{self._digest}{image.dtype}{list(image.shape)}".encode())
        key.update(image.numpy().tobytes())
        arrays = cached("vgg16", key.hexdigest(), lambda: self._compute(image))
        return torch.from_numpy(arrays["features"])

    @torch.no_grad()
    def _compute(self, image: torch.Tensor) -> Arrays:
        weights = _read(self._path)
        mean, deviation = torch.tensor([_MEAN, _DEVIATION]).view(2, 3, 1, 1)
        x = ((image[None] / 255 - mean) / deviation).to(memory_format=torch.channels_last)
        for block in _BLOCKS:
            for layer in block:
                kernel, bias = (weights[f"features.{layer}.{p}"] for p in ("weight", "bias"))
                x = functional.conv2d(x, kernel, bias, padding=1).relu_()
            x = functional.max_pool2d(x, 2)
        return {"features": x.flatten().numpy()}


@cache
def _read(path: Path) -> dict[str, torch.Tensor]:
    shapes: dict[str, tuple[int, ...]] = {}
    inputs = 3
    for block, width in _BLOCKS.items():
        for layer in block:
            shapes[f"features.{layer}.weight"] = (width, inputs, 3, 3)
            shapes[f"features.{layer}.bias"] = (width,)
            inputs = width
    try:
        with safe_open(path, "pt") as file:
            weights = {name: file.get_tensor(name).float() for name in shapes}
    except (OSError, SafetensorError) as error:
        raise DataError(f"cannot read VGG16 from {path} ({error}); {_REMEDY}") from error
    for name, shape in shapes.items():
        if weights[name].shape != shape or not weights[name].isfinite().all():
            raise DataError(f"{path} has no valid VGG16 tensor {name}; {_REMEDY}")
    return weights
