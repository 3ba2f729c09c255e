"""Named arrays in a safetensors file, which has no checksum of its own."""

from pathlib import Path

import xxhash
from safetensors import SafetensorError
from safetensors.numpy import load_file

from fedserve.errors import StateError
from fedserve.tensors.state import Arrays
from fedserve.wire.chunks import as_bytes


class DamagedFile(StateError):
    pass


def checksum(arrays: Arrays) -> str:
    digest = xxhash.xxh3_128()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}\0{array.dtype.name}\0{list(array.shape)}\0".encode())
        digest.update(as_bytes(array))
    return digest.hexdigest()


def read_checked(path: Path, expected: str) -> Arrays:
    try:
        path.open("rb").close()  # safetensors reports an unreadable file as a missing one
        arrays = load_file(path)
    except (FileNotFoundError, SafetensorError) as error:
        raise DamagedFile(f"{path} is damaged or missing ({error})") from error
    if checksum(arrays) != expected:
        raise DamagedFile(f"{path} is damaged (its checksum does not match)")
    return arrays
