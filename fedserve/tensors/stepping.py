"""Tells whoever follows a torch model's parameters of each optimiser step that moves them."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

Follower = Callable[[float], None]
"""Called after a step, with its learning rate."""

_followers: dict[int, Follower] = {}  # by the id of each parameter


def follow(parameters: Iterable[Any], follower: Follower) -> Callable[[], None]:
    """In place of any earlier follower, until the function that it returns is called."""
    _hook_optimisers()
    held = {id(parameter): parameter for parameter in parameters}  # so that no id is reused
    _followers.update(dict.fromkeys(held, follower))

    def stop() -> None:
        for key in held:
            if _followers.get(key) is follower:
                del _followers[key]

    return stop


def note_step(parameters: Iterable[Any], rate: float) -> None:
    """For training that uses no torch.optim optimiser."""
    if _followers and (
        follower := next(filter(None, map(_followers.get, map(id, parameters))), None)
    ):
        follower(rate)


@cache
def _hook_optimisers() -> None:
    """Once and for good: torch's table of hooks must not change while another thread steps."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def after_step(optimiser: Any, *_: object) -> None:
        if _followers:
            groups = optimiser.param_groups
            parameters = (parameter for group in groups for parameter in group["params"])
            note_step(parameters, float(groups[0].get("lr") or 1))

    register_optimizer_step_post_hook(after_step)
