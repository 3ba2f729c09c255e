"""How rules size up the sites, and put an update together from parameters and buffers."""

from statistics import median_low

import numpy as np

from fedserve.kernels.base import Floats, UpdateMatrix, Vector
from fedserve.rules.base import RoundContext

_BELIEVABLE_MULTIPLE = 30


def enrolled_sizes(context: RoundContext) -> Floats:
    """Each client's enrolled size, or zero."""
    sizes = context.enrolled_examples or [None] * len(context.client_ids)
    return np.array([size or 0 for size in sizes], np.float64)


def claimed_sizes(context: RoundContext) -> Floats:
    return context.examples if context.claimed_examples is None else context.claimed_examples


def believed_sizes(context: RoundContext, typical: int | None) -> tuple[Floats, Floats]:
    """Each client's size, and its count for FedAvg. A claim beyond belief earns a typical one."""
    enrolled, claimed = enrolled_sizes(context), claimed_sizes(context)
    usual = max(1, typical or median_low(claimed))
    believed = (enrolled > 0) | (claimed <= _BELIEVABLE_MULTIPLE * usual)
    sizes = np.where(enrolled > 0, enrolled, np.where(believed & (claimed > 1), claimed, usual))
    return sizes, np.where(believed, context.examples, np.minimum(context.examples, usual))


def parameters_of(updates: UpdateMatrix, context: RoundContext) -> UpdateMatrix:
    """The updates without their buffers."""
    count = context.parameter_count
    return updates.columns(0, count) if count and count < updates.d else updates


def mix(parameters: UpdateMatrix, weights: Floats, buffers: Vector | None) -> Vector:
    """A whole update: a weighted sum of the parameters, then the given buffers."""
    total = parameters.weighted_sum(weights)
    return total if buffers is None else parameters.backend.xp.concatenate([total, buffers])
