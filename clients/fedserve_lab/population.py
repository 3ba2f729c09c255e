"""The simulated clients: their names and their data."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fedserve.errors import ConfigError, DataError
from fedserve.names import check_name
from fedserve.tasks.dataset import Examples, Rows, SimulationTask, TaskData
from fedserve.tensors.arrays import dtype_name
from fedserve.tensors.named import named_tensors
from fedserve_lab import partitions
from fedserve_lab.seeds import stream
from fedserve_lab.settings import Settings


def load_data(task: SimulationTask) -> TaskData:
    """The task's data as NumPy arrays, checked."""
    data = task.data()
    if not isinstance(data, TaskData):
        raise ConfigError(f"the task's data() returned {type(data).__name__}, not a TaskData")
    return replace(
        data,
        train=checked("training", data.train, task, data.classes),
        test=checked("test", data.test, task, data.classes),
    )


def checked(name: str, given: Any, task: SimulationTask, classes: int | None) -> Examples:
    """(inputs, targets) as arrays of the types that the model and its loss take."""
    if not (isinstance(given, tuple | list) and len(given) == 2) or isinstance(given[0], Mapping):
        raise DataError(f"the lab deals out the {name} data, so it must be two arrays")
    inputs, targets = map(np.asarray, given)
    if not 0 < len(inputs) == len(targets):
        raise DataError(f"the {name} data has {len(inputs)} inputs and {len(targets)} targets")
    if classes:
        if targets.ndim != 1 or not np.isin(targets, np.arange(classes)).all():
            raise DataError(f"the {name} data has targets outside the classes 0 to {classes - 1}")
        targets = targets if targets.dtype.kind == "f" else targets.astype(np.int64, copy=False)
    # float64 is NumPy's default, and so no choice unless the model uses it too.
    if "float64" not in map(dtype_name, named_tensors(task.model).values()):
        inputs, targets = (
            x.astype(np.float32) if x.dtype == float else x for x in (inputs, targets)
        )
    return Examples(inputs, targets)


def deal(settings: Settings, task: SimulationTask, data: TaskData) -> dict[str, Rows]:
    """Client id -> its rows of the training data."""
    rng = stream(settings.seed, "partition")
    count = settings.clients or task.clients or len(data.groups or ()) or 100
    if count > data.train.size:
        raise ConfigError(f"{data.train.size} training examples are too few for {count} clients")
    names = [f"c{index:0{len(str(count - 1))}}" for index in range(count)]
    targets = data.train.targets
    if data.groups and settings.non_iid is None and settings.dirichlet is None:
        if (settings.clients or 0) > len(data.groups):
            raise ConfigError(
                f"the task has {len(data.groups)} natural clients, not {count}; "
                "to deal its data afresh, set non_iid or dirichlet"
            )
        chosen = sorted(rng.permutation(sorted(data.groups))[:count].tolist())
        shards = [np.asarray(data.groups[name]) for name in chosen]
        names = chosen if _usable_as_ids(chosen) else names[: len(chosen)]
    elif not data.classes:
        if settings.non_iid or settings.dirichlet:
            raise ConfigError("non_iid and dirichlet need a task whose data has classes")
        shards = partitions.at_random(data.train.size, count, rng)
    elif settings.dirichlet:
        shards = partitions.by_dirichlet(targets, data.classes, count, settings.dirichlet, rng)
    else:
        shards = partitions.by_degree(targets, data.classes, count, settings.non_iid or 0, rng)
    if settings.size_ratio > 1:
        shards = partitions.thinned(shards, settings.size_ratio, rng)
    if empty := sum(not len(rows) for rows in shards):
        raise ConfigError(f"{empty} of {len(shards)} clients would hold no data; use fewer clients")
    return dict(zip(names, shards, strict=True))


def _usable_as_ids(names: list[str]) -> bool:
    try:
        return all(check_name("client id", name) for name in names)
    except ConfigError:
        return False
