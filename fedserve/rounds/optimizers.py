"""Server optimisers (Reddi et al., "Adaptive Federated Optimization"), on top of any rule."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from fedserve.config import OptimizerConfig

Floats32 = NDArray[np.float32]
Moments = Mapping[str, Floats32]


def optimizer_step(
    config: OptimizerConfig, moments: Moments, update: Floats32, parameter_count: int
) -> tuple[Floats32, Moments]:
    """The step to add to the model, and the new moments. Buffers skip the optimiser."""
    adaptive = config.name in ("fedadam", "fedyogi")
    rate = config.learning_rate or (0.01 if adaptive else 1.0)
    if config.name == "sgd" and rate == 1:
        return update, {}
    step, g = update.copy(), update[:parameter_count]
    direction: NDArray[np.floating]
    with np.errstate(over="ignore", invalid="ignore"):
        if config.name == "sgd":
            direction, moments = g, {}
        elif config.name == "fedavgm":
            direction = config.beta1 * moments.get("m", 0) + g
            moments = {"m": direction}
        else:
            m = config.beta1 * moments.get("m", 0) + (1 - config.beta1) * g
            v, squared = moments.get("v", np.float32(config.epsilon**2)), g * g
            if config.name == "fedadam":
                v = config.beta2 * v + (1 - config.beta2) * squared
            else:
                v = v - (1 - config.beta2) * squared * np.sign(v - squared)
            direction, moments = m / (np.sqrt(v) + config.epsilon), {"m": m, "v": v}
        np.multiply(direction, rate, out=step[:parameter_count])
    return step, moments
