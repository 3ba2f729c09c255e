"""Divides a data set's rows into training, validation and test rows, and into natural clients."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedserve.errors import DataError
from fedserve.tasks.dataset import Examples, Rows, TaskData, hold_out


def draw_test_rows(strata: NDArray[Any], share: float) -> NDArray[np.bool_]:
    """Marks that share of each stratum. No seed changes it, so all runs report on one test set."""
    generator = np.random.default_rng(0)
    is_test = np.zeros(len(strata), bool)
    for rows in rows_by_name(strata).values():
        is_test[generator.permutation(rows)[: round(share * len(rows))]] = True
    return is_test


def split(
    is_test: NDArray[np.bool_], validation_size: int | None, seed: int
) -> tuple[Rows, Rows, Rows]:
    """Training, validation and test rows. By default a tenth, at most 5,000, is held out."""
    test, others = np.flatnonzero(is_test), np.flatnonzero(~is_test)
    if not len(test) or len(others) < 2:
        raise DataError(f"{len(others)} training and {len(test)} test examples are too few")
    if validation_size is None:
        validation_size = min(5000, max(1, len(others) // 10))
    validation, train = hold_out(len(others), validation_size, seed)
    # Files are often sorted by label or client, and a rule may look at only the first rows.
    return others[train], np.random.default_rng(seed).permutation(others[validation]), test


def rows_by_name(names: NDArray[Any]) -> dict[str, Rows]:
    distinct, counts = np.unique(names, return_counts=True)
    pieces = np.split(np.argsort(names, kind="stable"), np.cumsum(counts)[:-1])
    return dict(zip(map(str, distinct), pieces, strict=False))


def divide(
    examples: Examples,
    rows: tuple[Rows, Rows, Rows],
    classes: int,
    owners: NDArray[np.str_] | None = None,
) -> tuple[Examples, TaskData]:
    """The validation examples and all the rest. `owners` names each example's natural client."""
    train, validation, test = rows
    groups = None if owners is None else rows_by_name(owners[train])
    data = TaskData(examples.take(train), examples.take(test), classes, groups)
    return examples.take(validation), data


def typical_size(data: TaskData) -> int:
    """The median size of the natural clients."""
    assert data.groups
    return round(np.median([len(rows) for rows in data.groups.values()]))
