"""Clips each update, and adds noise to their sum: (Σ trustᵢ·uᵢ·min(1, C/‖uᵢ‖) + N(0, z²C²)) / m.

Whatever one site sends then moves the sum by at most C. The divisor m is `clients_per_round`,
whoever answers. Integers stay as they are, since noise cannot cover them.
"""

import logging
from dataclasses import replace

import numpy as np

from fedserve.config import RunConfig
from fedserve.errors import ConfigError
from fedserve.kernels.base import Backend, UpdateMatrix, Vector
from fedserve.names import some_of
from fedserve.privacy.accounting import Mechanism
from fedserve.privacy.noise import add_noise, add_noise_on_card
from fedserve.rules.base import Outcome, RoundContext, Rule
from fedserve.rules.clipping import clip_factors
from fedserve.rules.fedavg import FedAvg
from fedserve.rules.screen_each import ScreenEach
from fedserve.tensors.layout import Layout

log = logging.getLogger("fedserve")


def require_private(rule: Rule, name: str) -> None:
    """By exact type: a subclass or a pre-step may compare the updates."""
    if type(rule) not in (FedAvg, ScreenEach):
        raise ConfigError(
            f"privacy: rule {name!r}, with its parameters, lets one site's update decide what "
            "becomes of the others', which the noise does not cover. Leave `rule` out, or use "
            '"screen-each" or "fedavg" with no step before it'
        )


def explain(mechanism: Mechanism, config: RunConfig, layout: Layout) -> None:
    noise = mechanism.noise_multiplier * layout.float_count**0.5 / config.clients_per_round
    log.log(
        logging.WARNING if noise > 10 else logging.INFO,
        "privacy: noise multiplier %.4g; a round's noise is %.3g times as long as the clip%s",
        *(mechanism.noise_multiplier, noise),
        ". The model will hardly learn: select more sites, or train fewer values" * (noise > 10),
    )
    if buffers := [spec.name for spec, _ in layout.floats if spec.role == "buffer"]:
        text = (
            "privacy: %s share the clip and get noise too; list them under `local` if they suffer"
        )
        log.warning(text, some_of(buffers, 3))
    if integers := [spec.name for spec, _ in layout.integers if not spec.counts_batches]:
        log.warning("privacy: noise cannot cover %s, so they never change", some_of(integers, 3))


def private_outcome(
    rule: Rule, updates: UpdateMatrix, context: RoundContext, clip: float, divisor: int
) -> Outcome:
    """Before the noise. Each client's score is its update's length over the clip."""
    lengths = np.sqrt(updates.squared_norms)
    shrink = clip_factors(lengths, clip)
    weights = shrink / divisor
    outcome = Outcome(None, rule.name)
    if isinstance(rule, ScreenEach):
        outcome = rule.screen(updates, context, shrink)
        weights *= np.clip(np.asarray(outcome.weights), 0, 1)
    total = updates.weighted_sum(weights) if weights.any() else None
    return replace(outcome, update=total, weights=weights, scores=lengths / clip)


def with_noise(
    backend: Backend,
    total: Vector | None,
    size: int,
    mechanism: Mechanism,
    divisor: int,
    key: bytes,
) -> Vector:
    """In place. Also if no update was used: a round that changed nothing would tell as much."""
    total = backend.xp.zeros(size, np.float32) if total is None else total
    deviation = mechanism.noise_multiplier * mechanism.clip / divisor
    if backend.is_host:
        add_noise(total, deviation, key)
    else:
        add_noise_on_card(backend.xp, total, deviation, key)
    return total
