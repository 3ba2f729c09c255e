"""Simulations that a benchmark keeps in a folder, and does not run twice."""

from pathlib import Path

import xxhash

from fedserve_lab.result import RESULT_FILE, SimulationResult
from fedserve_lab.settings import Settings
from fedserve_lab.simulation import simulate


def folder_of(settings: Settings, out: Path) -> Path:
    key = xxhash.xxh3_64_hexdigest(settings.model_dump_json(exclude_defaults=True).encode())
    return out / f"{settings.rule}-{key}"


def cached_run(settings: Settings, out: Path, workers: int | None) -> SimulationResult:
    folder = folder_of(settings, out)
    if (folder / RESULT_FILE).exists():
        return SimulationResult.load(folder)
    return simulate(settings, folder, workers)
