"""UCI Heart Disease (Janosi, Steinbrunn, Pfisterer and Detrano; CC BY 4.0): four hospitals."""

import math
from pathlib import Path

import numpy as np
from torch import nn

from fedserve.errors import DataError
from fedserve.tasks.cache import Arrays
from fedserve.tasks.dataset import Examples, SimulationTask
from fedserve.tasks.sources import DEFAULT_FOLDER, Files, Source, expected_files
from fedserve.tasks.splits import divide, draw_test_rows, split, typical_size
from fedserve.tasks.tables import read_rows
from fedserve.tasks.training import glorot, train_sgd

_FILES = {f"processed.{h}.data": h for h in ("cleveland", "hungarian", "switzerland", "va")}
_COLUMNS = (
    *("age", "sex", "cp", "trestbps", "chol", "fbs", "restecg"),
    *("thalach", "exang", "oldpeak", "slope", "ca", "thal", "num"),
)
# A usual value and spread: fixed, so that no hospital has to share its statistics.
_MEASURES = {
    "age": (55, 10),
    "trestbps": (130, 20),
    "chol": (240, 60),
    "thalach": (140, 25),
    "oldpeak": (1, 1),
}
# slope, ca and thal are left out: only Cleveland recorded them for most patients.
_CATEGORIES = {
    "sex": (0, 1),
    "cp": (1, 2, 3, 4),
    "fbs": (0, 1),
    "restecg": (0, 1, 2),
    "exang": (0, 1),
}


def _read_patient(place: str, cells: list[str]) -> dict[str, float | None]:
    patient: dict[str, float | None] = {}
    for column, cell in zip(_COLUMNS, cells, strict=True):
        if cell in ("?", "") and column != "num":
            patient[column] = None
            continue
        try:
            value = float(cell)
        except ValueError:
            value = math.nan
        allowed = range(5) if column == "num" else _CATEGORIES.get(column)
        if not -9 < value < 1000 or (allowed and value not in allowed):
            raise DataError(f"{place}: {column} cannot be {cell!r}")
        patient[column] = None if value == 0 and column in ("trestbps", "chol") else value
    return patient


def _features(patient: dict[str, float | None]) -> list[float]:
    """What was not measured becomes zero."""
    measures = [
        0 if (value := patient[column]) is None else (value - usual) / spread
        for column, (usual, spread) in _MEASURES.items()
    ]
    return measures + [patient[c] == level for c, levels in _CATEGORIES.items() for level in levels]


def _parse(files: Files) -> Arrays:
    # Keyed by their values, since a patient listed twice could be both trained and tested on.
    patients: dict[tuple[float | None, ...], tuple[list[float], bool, str]] = {}
    for name, content in expected_files(files, _FILES).items():
        rows = [_read_patient(place, cells) for place, cells in read_rows(name, content, _COLUMNS)]
        if not rows:
            raise DataError(f"{name} is empty")
        for row in rows:
            patients.setdefault(
                tuple(row.values()), (_features(row), row["num"] != 0, _FILES[name])
            )
    features, diseased, hospitals = zip(*patients.values(), strict=True)
    return {
        "features": np.array(features, np.float32),
        "labels": np.array(diseased, np.int64),
        "hospitals": np.array(hospitals),
    }


SOURCE = Source(
    task="heart-disease",
    archives=("heart*disease*.zip",),
    select=lambda names: [name for name in names if name.name.lower() in _FILES],
    parse=_parse,
    fetch="processed.{cleveland,hungarian,switzerland,va}.data from "
    "https://archive.ics.uci.edu/ml/machine-learning-databases/heart-disease/",
)


def make_task(
    seed: int = 0, data_dir: Path = DEFAULT_FOLDER, validation_size: int | None = None
) -> SimulationTask:
    """Logistic regression on whether a patient has the disease."""
    arrays = SOURCE.load(data_dir)
    examples, hospitals = Examples(arrays["features"], arrays["labels"]), arrays["hospitals"]
    rows = split(draw_test_rows(hospitals, 0.25), validation_size, seed)
    validation, data = divide(examples, rows, 2, hospitals)
    return SimulationTask(
        model=glorot(nn.Linear(examples.inputs.shape[1], 2)),
        validation=validation,
        train=train_sgd,
        config={"learning_rate": 0.05, "local_epochs": 1, "batch_size": 10},
        client_examples=typical_size(data),
        data=lambda: data,
        clients_per_round=len(_FILES),
        rounds=50,
    )
