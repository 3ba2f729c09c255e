"""Scores candidate models on the server's held-out data."""

from collections.abc import Mapping
from typing import Any

from fedserve.errors import ConfigError
from fedserve.kernels.base import Backend
from fedserve.tasks.task import Task
from fedserve.tensors.frameworks import is_torch_module, is_tree
from fedserve.tensors.layout import Layout
from fedserve.validation.scorer import Scorer


def make_validator(
    task: Task, layout: Layout, backend: Backend, config: Mapping[str, Any], seed: int
) -> Scorer | None:
    """The most capable validator that the task allows. It never touches `task.model`."""
    if task.validation is None or is_tree(task.model):
        if task.evaluate is None and task.validation is not None:
            raise ConfigError(
                "`validation` needs a model that can be called; for plain arrays, set `evaluate`"
            )
        return None if task.evaluate is None else Scorer(task, layout, backend, seed)

    from fedserve.validation.held_out import HeldOutScorer
    from fedserve.validation.pairing import Pairing
    from fedserve.validation.recipe import RecipeScorer

    pairing = Pairing(task, layout, backend, seed)
    if task.train and is_torch_module(task.model) and (pairing.classifies or pairing.task.loss):
        return RecipeScorer(pairing, layout, backend, seed, config)
    return HeldOutScorer(pairing, layout, backend, seed)


def what_would_be_stronger(task: Task, rule: str) -> str | None:
    """What the task lacks for a better default than `rule`."""
    if rule == "median":
        return "`validation` or `evaluate` in a task would give ensemble, and `train` as well guard"
    if rule == "guard":
        return None
    if not is_torch_module(task.model):
        return "guard needs a torch Module"
    if lacking := [f"`{key}`" for key in ("validation", "train") if getattr(task, key) is None]:
        return f"{' and '.join(lacking)} in the task would give guard"
    return "the task does not classify, so it must also set `loss` to get guard"
