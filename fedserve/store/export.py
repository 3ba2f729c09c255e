"""Writes a model as a plain file."""

from pathlib import Path
from typing import Any

from fedserve.errors import ConfigError
from fedserve.files import check_writable, replacing
from fedserve.privacy.accounting import epsilon_of
from fedserve.store.disk import Disk
from fedserve.store.reader import RunReader
from fedserve.tensors.arrays import as_torch
from fedserve.tensors.state import Arrays, ModelState

_TORCH_SUFFIXES = (".pt", ".pth")


def export_model(
    folder: Path, target: Path, number: int | None, best: bool = False
) -> dict[str, Any]:
    """Returns what it has noted in the file: the round, and a private run's guarantee."""
    refuse_inside(folder.parent.parent, target)
    check_writable(target)
    with RunReader(folder) as stored:
        number, state = stored.kept_model(_best_round(stored) if best else number)
    metadata = {"round": number, **_guarantee(folder)}  # read after the model, so as to cover it
    write_model(state, target, {f"fedserve_{key}": str(x) for key, x in metadata.items()})
    return metadata


def _guarantee(folder: Path) -> dict[str, Any]:
    """Of a private run as a whole, since later rounds may lead to a model's being chosen."""
    with RunReader(folder) as stored:
        if not (privacy := stored.settings()["privacy"]):
            return {}
        most = max((each.cost for each in stored.spending().values()), default=0.0)
        seeded = {"noise": "seeded, so not private"} if stored.fact("seeded_noise") else {}
    return {"epsilon": epsilon_of(most, privacy["delta"]), "delta": privacy["delta"], **seeded}


def _best_round(stored: RunReader) -> int:
    if best := stored.best():
        return best.round
    names = sorted({name for scores in stored.scores().values() for name in scores.sites})
    raise ConfigError(
        f"set best_by to one of the metrics that the sites report: {', '.join(names)}"
        if names
        else "no kept model has a score; that takes validation data, or `evaluate` at enough sites"
    )


def refuse_inside(state_dir: Path, target: Path) -> None:
    if target.parent.resolve().is_relative_to((state_dir / "runs").resolve()):
        raise ConfigError(f"cannot write {target}: that folder is the server's own")


def write_model(state: ModelState, target: Path, metadata: dict[str, str]) -> None:
    """Tied tensors appear under each name, for `load_state_dict`."""
    with replacing(target) as draft:
        if target.suffix.lower() in _TORCH_SUFFIXES:
            _save_for_torch(state.tensors(), draft)
        elif wide := [spec.name for spec in state.layout.specs if spec.dtype == "complex128"]:
            raise ConfigError(
                f"safetensors cannot hold the complex128 {wide[0]!r}; name a .pt file"
            )
        else:
            Disk().write(draft, state.tensors(), {"format": "pt", **metadata})


def _save_for_torch(tensors: Arrays, path: Path) -> None:
    import torch

    torch.save({name: as_torch(values.copy()) for name, values in tensors.items()}, path)
