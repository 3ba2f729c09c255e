"""Cuts the packaged `fashion-mnist-mini` sample: the first images of each class, unchanged.

Usage: python scripts/cut_fashion_mnist_mini.py [SOURCE_FOLDER [TARGET_FOLDER]]
"""

import argparse
import gzip
import struct
from pathlib import Path

import numpy as np

from fedserve.tasks.fashion_mnist_files import CLASSES, DEBIAN_FOLDER, MINI_FOLDER, read_split

IMAGES_PER_CLASS = {"train": 600, "t10k": 100}


def write_idx(path: Path, array: np.ndarray) -> None:
    header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
    path.write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes(), mtime=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", type=Path, default=DEBIAN_FOLDER)
    parser.add_argument("target", nargs="?", type=Path, default=MINI_FOLDER)
    folders = parser.parse_args()
    for split, count in IMAGES_PER_CLASS.items():
        full = read_split(folders.source, split)
        rows = [np.flatnonzero(full.targets == label)[:count] for label in range(CLASSES)]
        images, labels = full.take(np.sort(np.concatenate(rows)))
        write_idx(folders.target / f"{split}-images-idx3-ubyte.gz", images[:, 0])
        write_idx(folders.target / f"{split}-labels-idx1-ubyte.gz", labels)


if __name__ == "__main__":
    main()
