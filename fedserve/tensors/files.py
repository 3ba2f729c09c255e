"""Reads weights as people save them. Nothing in a file is ever run."""

import json
import pickle
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from fedserve.errors import ConfigError
from fedserve.names import error_line, one_line, some_of
from fedserve.tensors.binding import Binding
from fedserve.tensors.describe import describe
from fedserve.tensors.layout import Layout
from fedserve.tensors.named import named_tensors

TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_IN_A_FOLDER = ("*.safetensors.index.json", "*.safetensors", "*.bin.index.json", "*model.bin")
_CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model")
_CURE = "save the model's state_dict with safetensors or torch.save"


def read_weights(path: Path) -> dict[str, Any]:
    """From safetensors, torch.save or NumPy's savez; an index of shards; or a folder with one."""
    try:
        tensors = _read(_chosen_in(path) if path.is_dir() else path)
    except OSError as error:
        raise ConfigError(f"cannot read weights {path}: {error}") from error
    if not tensors:
        raise ConfigError(f"{path} holds no tensors; {_CURE}")
    return tensors


def load_weights(
    model: Any, weights: str | PathLike[str] | Mapping[str, Any], local: Sequence[str] = ()
) -> None:
    """Loads an exported model, or `Server.weights()`, into a model of any kind that fits it.

    The model keeps its own tensors that match a pattern in `local`.
    """
    given = weights if isinstance(weights, Mapping) else read_weights(Path(weights))
    is_local = Layout((), local).is_local
    tensors = {name: x for name, x in named_tensors(given).items() if not is_local(name)}
    Binding(model, Layout(describe(tensors).specs, local)).load(tensors)


def _chosen_in(folder: Path) -> Path:
    for pattern in (*_IN_A_FOLDER, *(f"*{suffix}" for suffix in TORCH_SUFFIXES)):
        if len(found := sorted(folder.glob(pattern))) == 1:
            return found[0]
        if found:
            names = some_of([path.name for path in found])
            raise ConfigError(f"{folder} holds several weights files; name one of {names}")
    raise ConfigError(f"{folder} holds no weights file; {_CURE}")


def _read(path: Path) -> dict[str, Any]:
    return _shards(path) if path.suffix.lower() == ".json" else _one_file(path)


def _shards(index: Path) -> dict[str, Any]:
    try:
        places = dict(json.loads(index.read_bytes())["weight_map"])
        shards = {name: index.with_name(name) for name in places.values()}
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ConfigError(
            f"{index} is no index of shards, which lists files beside it under weight_map "
            f"({error_line(error)})"
        ) from None
    tensors = {name: x for shard in shards.values() for name, x in _one_file(shard).items()}
    if missing := sorted(places.keys() - tensors):
        raise ConfigError(f"{index} lists {missing[0]!r}, which its shards do not hold")
    return tensors


def _one_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] == b"{":  # whatever its name: an export may have any
        return _safetensors(path)
    if path.suffix.lower() == ".npz":
        return _npz(path)
    if path.suffix.lower() in TORCH_SUFFIXES:
        return _torch(path)
    raise ConfigError(f"{path} is no safetensors, .npz or PyTorch file; {_CURE}")


def _safetensors(path: Path) -> dict[str, Any]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "np") as file:
            names = file.keys()
            needs_torch = any(file.get_slice(name).get_dtype().startswith("F8") for name in names)
        with safe_open(path, "pt" if needs_torch else "np") as file:
            return {name: file.get_tensor(name) for name in names}
    except (SafetensorError, TypeError) as error:
        raise ConfigError(f"cannot read weights {path} as safetensors: {error}") from error


def _npz(path: Path) -> dict[str, Any]:
    try:
        with np.load(path) as file:
            return {name.removeprefix("arr_"): values for name, values in file.items()}
    except (ValueError, BadZipFile, EOFError, TypeError) as error:
        raise ConfigError(f"cannot read weights {path} as arrays: {error}") from error


def _torch(path: Path) -> dict[str, Any]:
    import torch

    try:
        saved = torch.load(path, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, LookupError) as error:
        raise ConfigError(
            f"{path} is damaged, or holds objects that only running its code could load "
            f"({one_line(str(error).partition('.')[0], 100)}); {_CURE}"
        ) from error
    if isinstance(saved, Mapping):  # a checkpoint also holds the optimiser and the like
        inner = (saved[key] for key in _CHECKPOINT_KEYS if isinstance(saved.get(key), Mapping))
        saved = next(inner, saved)
    try:
        return named_tensors(saved)
    except ConfigError as error:
        raise ConfigError(f"{path} is no state_dict ({error}); {_CURE}") from error
