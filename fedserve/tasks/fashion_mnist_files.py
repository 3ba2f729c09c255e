"""Finds and reads Fashion-MNIST's four IDX files."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedserve.errors import DataError
from fedserve.tasks.dataset import Examples

CLASSES = 10
MINI_FOLDER = Path(__file__).with_name("fashion_mnist_mini")
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
SHA256 = {
    "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",  # noqa: E501
    "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",  # noqa: E501
    "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
}
_MAX_BYTES = 2**31
_REMEDY = (
    f"put the four *-ubyte.gz files from {URL} in a folder and name it as data_dir, "
    "or install Debian's dataset-fashion-mnist"
)


def find_folder(named: Path | None) -> Path:
    """The folder that the user named, else Debian's, else a checksummed download."""
    if named is not None:
        return Path(named).expanduser()
    if DEBIAN_FOLDER.is_dir():
        return DEBIAN_FOLDER
    import pooch

    cache = Path(pooch.os_cache("fedserve")) / "fashion-mnist"
    for name, checksum in SHA256.items():
        try:
            pooch.retrieve(URL + name, f"sha256:{checksum}", fname=name, path=cache)
        except (OSError, ValueError) as error:
            cause = "wrong checksum" if type(error) is ValueError else type(error).__name__
            raise DataError(f"cannot download {name} ({cause}); {_REMEDY}") from error
    return cache


def read_split(folder: Path, split: str) -> Examples:
    """The split `train` or `t10k`."""
    images = _read_idx(folder, f"{split}-images-idx3-ubyte", (28, 28))
    labels = _read_idx(folder, f"{split}-labels-idx1-ubyte", ())
    if len(images) != len(labels) or labels.max() >= CLASSES:
        raise DataError(f"the {split} labels in {folder} do not fit the images; {_REMEDY}")
    return Examples(images[:, None], labels.astype(np.int64))


def _read_idx(folder: Path, name: str, item_shape: tuple[int, ...]) -> NDArray[np.uint8]:
    packed, unpacked = folder / f"{name}.gz", folder / name
    path = unpacked if unpacked.is_file() else packed
    header = struct.Struct(f">{2 + len(item_shape)}I")
    try:
        with gzip.open(path) if path is packed else path.open("rb") as file:
            magic, count, *shape = header.unpack(file.read(header.size))
            size = count * math.prod(shape)
            if magic != 0x801 + len(shape) or tuple(shape) != item_shape:
                raise ValueError("wrong header")
            if not 0 < size <= _MAX_BYTES:
                raise ValueError(f"its header promises {count} items")
            content = file.read(size + 1)  # reading past the end makes gzip check its CRC
            if len(content) != size:
                raise ValueError("wrong length")
    except FileNotFoundError:
        raise DataError(f"{path} is missing; {_REMEDY}") from None
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise DataError(f"cannot read {path} ({error}); {_REMEDY}") from error
    return np.frombuffer(content, np.uint8).reshape(count, *item_shape).copy()
