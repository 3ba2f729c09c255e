"""Scores candidate models on the server's held-out data."""

from collections.abc import Mapping
from typing import Any

from fedserve.errors import ConfigError, device_errors
from fedserve.kernels.base import Backend
from fedserve.tasks.task import Task
from fedserve.tensors.frameworks import is_torch_module, is_tree
from fedserve.tensors.layout import Layout
from fedserve.tensors.state import ModelState
from fedserve.validation.scorer import Scorer


@device_errors()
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
    from fedserve.validation.slopes import LossScorer

    pairing = Pairing(task, layout, backend, seed)
    if is_torch_module(task.model) and (pairing.classifies or pairing.task.loss):
        if task.train:
            return RecipeScorer(pairing, layout, backend, seed, config)
        scorer = LossScorer(pairing, layout, backend, seed)
        if scorer.has_gradient(ModelState.of(task.model, layout)):
            return scorer
    return HeldOutScorer(pairing, layout, backend, seed)


def what_would_be_stronger(task: Task, rule: str) -> str | None:
    """What the task lacks for a better default than `rule`."""
    if rule == "guard":
        return None if task.train else "`train` in the task would let it catch boosted backdoors"
    if rule != "ensemble":
        return "`validation` in a task would give guard, and `evaluate` ensemble"
    if not is_torch_module(task.model):
        return "guard needs a torch Module"
    if task.validation is None:
        return "`validation` in the task would give guard"
    return "a `loss` that torch can differentiate would give guard"
