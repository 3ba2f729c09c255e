"""Scores candidate models on the server's held-out data."""

import logging
from collections.abc import Mapping
from typing import Any

from fedserve.errors import ConfigError
from fedserve.kernels.base import Backend
from fedserve.tasks.task import Task
from fedserve.tensors.layout import Layout
from fedserve.validation.scorer import Scorer

log = logging.getLogger("fedserve")


def make_validator(
    task: Task, layout: Layout, backend: Backend, config: Mapping[str, Any], seed: int
) -> Scorer | None:
    """The most capable validator that the task allows. It never touches `task.model`."""
    if task.validation is None or isinstance(task.model, Mapping):
        if task.evaluate is None and task.validation is not None:
            raise ConfigError("`validation` needs a torch Module; for a dict, set `evaluate`")
        return None if task.evaluate is None else Scorer(task, layout, backend, seed)

    from fedserve.validation.held_out import HeldOutScorer
    from fedserve.validation.recipe import RecipeScorer, UnknownLoss

    if task.train is not None:
        try:
            return RecipeScorer(task, layout, backend, seed, config)
        except UnknownLoss as error:
            log.warning("the task's `train` is of no use to the server: %s", error)
    return HeldOutScorer(task, layout, backend, seed)
