"""The model and the updates of a benchmark round.

Every vector repeats a Gaussian block of prime length. A reference computed on the blocks therefore
checks every value of a model of any size, and a chunk that lands in the wrong place shows.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bench.rounds.link import Link
from fedserve.tasks.task import Task

Floats32 = NDArray[np.float32]

PERIOD = 10_007


@dataclass(frozen=True)
class Workload:
    rule: str
    n: int
    d: int
    tensors: int = 12
    link: Link | None = None
    """Each site's. Without one, sites reach the server directly."""


def initial_block() -> Floats32:
    return np.random.default_rng([0]).standard_normal(PERIOD, np.float32)


def update_block(site: int) -> Floats32:
    """Site 2 is nearest to all others, so that every variant of Krum picks it."""
    block = np.random.default_rng([1, site]).standard_normal(PERIOD, np.float32)
    return block * np.float32(0.25 if site == 2 else 1)


def update_blocks(sites: Iterable[int]) -> NDArray[np.float64]:
    return np.array([update_block(site) for site in sites], np.float64)


def as_model(flat: Floats32, tensors: int) -> dict[str, Floats32]:
    return {f"layer{index:02}": part for index, part in enumerate(np.array_split(flat, tensors))}


def _periods(tensors: Iterable[Floats32], block: Floats32) -> Iterable[tuple[Floats32, Floats32]]:
    """Views that cover the tensors, each with the block as it lines up there."""
    offset = 0
    for tensor in tensors:
        aligned, whole = np.roll(block, -offset), len(tensor) // PERIOD * PERIOD
        yield tensor[:whole].reshape(-1, PERIOD), aligned
        yield tensor[None, whole:], aligned[: len(tensor) - whole]
        offset += len(tensor)


def add_block(tensors: Iterable[Floats32], block: Floats32) -> None:
    """What stands in for training."""
    for view, aligned in _periods(tensors, block):
        view += aligned


def largest_error(tensors: Iterable[Floats32], block: Floats32) -> float:
    """How far the tensors are from the repeated block. NaN if they hold one."""
    errors = [
        np.abs(extreme(view, axis=0) - aligned).max()
        for view, aligned in _periods(tensors, block)
        for extreme in (np.min, np.max)
        if view.size
    ]
    return float(np.max(errors))


def make_task(d: int, tensors: int) -> Task:
    return Task(as_model(np.resize(initial_block(), d), tensors))
