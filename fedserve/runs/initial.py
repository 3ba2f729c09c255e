"""A run's task and its first model."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fedserve.config import RunConfig
from fedserve.errors import ConfigError, UpdateRefused
from fedserve.store.blobs import checksum
from fedserve.store.reader import RunReader
from fedserve.tasks.registry import load_task
from fedserve.tasks.task import Task
from fedserve.tensors.arrays import as_numpy
from fedserve.tensors.describe import describe
from fedserve.tensors.files import load_weights, read_weights
from fedserve.tensors.layout import Layout
from fedserve.tensors.named import named_tensors
from fedserve.validation.copying import private_copy

log = logging.getLogger("fedserve")


class Initial(NamedTuple):
    task: Task
    order: list[str]
    """Of the model's tensors. A weights file has none."""
    layout: Layout | None = None
    """If the task has no model to show one."""
    weights: str | None = None
    """What identifies the weights file."""


def initial(config: RunConfig, task: Task | None, store: RunReader | None) -> Initial:
    """`task` is an embedded server's."""
    if task is None and config.task:
        task = load_task(config.task, config.task_params, config.seed)
    order = list(named_tensors(task.model)) if task else []
    if not config.weights:
        if task is None:
            raise ConfigError(
                f'run {config.name!r} needs task = "NAME" or weights = "FILE.safetensors"'
            )
        return Initial(task, order)
    if store and _began_with(config.weights, store):
        log.info("resuming from the state directory; %s is not read again", config.weights)
        layout = (
            None if task else Layout(Layout.from_json(store.fact("layout")).specs, config.local)
        )
        return Initial(task or Task(model={}), order, layout, store.fact("meaning")["weights"])
    tensors = read_weights(config.weights)
    digest = checksum({name: as_numpy(tensor) for name, tensor in tensors.items()})
    task = warm_started(task, config, tensors) if task else Task(tensors)
    return Initial(task, order, None, f"a file with checksum {digest}")


def warm_started(task: Task, config: RunConfig, tensors: Mapping[str, object]) -> Task:
    """The file may lack frozen tensors, as one of adapters does, and local ones."""
    model, given = private_copy(task.model), named_tensors(tensors)
    own, layout = named_tensors(model), describe(model, frozen=config.frozen)
    absent = [spec for spec in layout.frozen if given.keys().isdisjoint(spec.names)]
    constants = {spec.name: own[spec.name] for spec in absent if given.keys() & own.keys()}
    try:
        load_weights(model, constants | given, config.local)
    except UpdateRefused as misfit:
        cause = misfit.reason.replace("the run's model", "the file")
        raise ConfigError(
            f"weights {config.weights} do not fit the task's model: {cause}"
        ) from None
    return replace(task, model=model)


def _began_with(weights: Path, store: RunReader) -> bool:
    """The file may be gone, or an export may have replaced it. Only another one is a change."""
    earlier = store.fact("config")["weights"]
    return bool(earlier) and (Path(earlier).name == weights.name or not weights.exists())
