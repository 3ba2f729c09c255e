"""Server optimisers (Reddi et al., "Adaptive Federated Optimization"), on top of any rule."""

from dataclasses import dataclass
from types import ModuleType

import numpy as np

from fedserve.config import OptimizerConfig
from fedserve.engine.state import Moments
from fedserve.kernels.base import Vector

_MOMENTS = {"sgd": set[str](), "fedavgm": {"m"}, "fedadam": {"m", "v"}, "fedyogi": {"m", "v"}}


@dataclass(frozen=True)
class Step:
    change: Vector
    """What to add to the model: the rule's own update, if the optimiser leaves that as it is."""
    moments: Moments


def optimise(
    config: OptimizerConfig, moments: Moments, update: Vector, parameter_count: int, xp: ModuleType
) -> Step:
    """Buffers skip the optimiser. So does an empty update, lest momentum pass for progress."""
    adaptive = config.name in ("fedadam", "fedyogi")
    rate = config.learning_rate or (0.01 if adaptive else 1.0)
    if moments.keys() != _MOMENTS[config.name]:  # they are another optimiser's
        moments = {}
    if (config.name == "sgd" and rate == 1) or not update.any():
        return Step(update, moments)
    step, g = update.copy(), update[:parameter_count]
    with np.errstate(over="ignore", invalid="ignore"):
        if config.name == "sgd":
            direction = g
        elif config.name == "fedavgm":
            direction = config.beta1 * moments.get("m", 0) + g
            moments = {"m": direction}
        else:
            m = config.beta1 * moments.get("m", 0) + (1 - config.beta1) * g
            v, squared = moments.get("v", np.float32(config.epsilon**2)), g * g
            if config.name == "fedadam":
                v = config.beta2 * v + (1 - config.beta2) * squared
            else:
                v = v - (1 - config.beta2) * squared * xp.sign(v - squared)
            direction, moments = m / (xp.sqrt(v) + config.epsilon), {"m": m, "v": v}
        xp.multiply(direction, rate, out=step[:parameter_count])
    return Step(step, moments)
