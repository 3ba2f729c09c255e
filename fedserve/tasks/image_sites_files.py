"""Lists and reads images that lie in a folder for each site and, in it, one for each class."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fedserve.errors import DataError
from fedserve.tasks.sources import digest, is_hidden

_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")
_REMEDY = (
    "lay out PNG, JPEG, TIFF, BMP or WebP files as SITE/CLASS/IMAGE or SITE/CLASS/PATIENT/IMAGE "
    "in data/image-sites, or name their folder as data_dir"
)


class ImageFile(NamedTuple):
    path: Path
    site: str
    label: str
    patient: str
    """Images with the same value stay on one side of every split."""


def list_images(folder: Path) -> list[ImageFile]:
    """A file that is a copy of another is left out: it could be both trained and tested on."""
    images: dict[str, ImageFile] = {}
    for path in sorted(path for depth in range(4) for path in folder.glob("*/" * depth + "*")):
        name = path.relative_to(folder)
        if path.suffix.lower() not in _SUFFIXES or is_hidden(name):
            continue
        if len(name.parts) < 3:
            raise DataError(f"{path} is not in a site's class folder; {_REMEDY}")
        site, label, *below = name.parts
        patient = f"{site}/{below[0]}" if len(below) > 1 else str(name)
        image = ImageFile(path, site, label.casefold(), patient)
        try:
            first = images.setdefault(digest({"": path}), image)
        except OSError as error:
            raise DataError(f"cannot read {path}: {error.strerror}") from error
        if first.label != image.label:
            raise DataError(f"{first.path} and {path} are the same image in two classes")
    if len({image.label for image in images.values()}) < 2:
        raise DataError(f"{folder} does not hold images of two or more classes; {_REMEDY}")
    return list(images.values())


def read_pixels(images: Sequence[ImageFile], side: int) -> NDArray[np.uint8]:
    pixels = np.empty((len(images), 3, side, side), np.uint8)
    for row, image in zip(pixels, images, strict=True):
        try:
            with Image.open(image.path) as file:
                picture = _as_rgb(ImageOps.exif_transpose(file))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise DataError(f"cannot read {image.path} ({error}); replace or remove it") from error
        row[:] = np.moveaxis(np.asarray(picture.resize((side, side))), 2, 0)
    return pixels


def _as_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith(("I", "F")):  # a scan of 16 or 32 bits, which `convert` would clip
        values = np.asarray(picture, np.float64)
        if not np.isfinite(values).all():
            raise ValueError("it holds NaN or infinity")
        scaled = 255 * (values - values.min()) / (np.ptp(values) or 1)
        picture = Image.fromarray(np.rint(scaled).astype(np.uint8))
    return picture.convert("RGB")
