"""Applies the rule: many updates in, one out."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedserve.blocks import relative_noise
from fedserve.engine.memory import RoundMemory
from fedserve.engine.privatise import private_outcome, with_noise
from fedserve.engine.setup import Setup
from fedserve.engine.state import EngineState
from fedserve.engine.weigh import Weighed
from fedserve.errors import ConfigError
from fedserve.kernels.base import Vector
from fedserve.privacy.noise import new_key
from fedserve.rules.base import Outcome, RoundContext
from fedserve.rules.models import lower_median


@dataclass(frozen=True)
class Proposal:
    updates: Sequence[Weighed]
    """The rows that `outcome` speaks of."""
    outcome: Outcome
    notes: dict[str, Any]
    update: Vector | None
    """None if the rule used no update."""
    integers: NDArray[np.int64]


def propose(
    setup: Setup, before: EngineState, memory: RoundMemory, number: int, updates: Sequence[Weighed]
) -> Proposal:
    backend, validator, sent = setup.backend, setup.validator, [each.sent for each in updates]
    memory.discard_changes()  # of an earlier attempt
    if validator:
        validator.set_training(setup.training)
    context = RoundContext(
        client_ids=[each.client_id for each in sent],
        examples=np.array([each.examples for each in updates], np.float64),
        claimed_examples=np.array([each.examples for each in sent], np.float64),
        enrolled_examples=[each.enrolled_examples for each in sent],
        number=number,
        seed=setup.config.seed,
        model=validator.set_state(before.model) if validator else before.model.floats,
        parameter_count=setup.layout.parameter_count,
        validator=validator,
        training=setup.training,
        vectors=memory,
        notes=json.loads(json.dumps(before.notes)),  # a copy, just as a restart would read it
        rounding=relative_noise(bits) if (bits := setup.config.code_bits) else 0.0,
    )
    rows = [each.row for each in sent]
    if mechanism := setup.privacy:
        outcome, divisor = Outcome(None, setup.rule.name), setup.config.clients_per_round
        if rows:
            outcome = private_outcome(
                setup.rule, backend.matrix(rows), context, mechanism.clip, divisor
            )
        key, size = new_key(setup.noise_seed, number), setup.layout.float_count
        noisy = with_noise(backend, _checked_update(setup, outcome), size, mechanism, divisor, key)
        return Proposal(updates, outcome, context.notes, noisy, before.model.integers)
    outcome = setup.rule.aggregate(backend.matrix(rows), context)
    trusted = [each for row, each in enumerate(sent) if row not in outcome.excluded]
    integers = lower_median([each.integers for each in trusted or sent])
    update = _checked_update(setup, outcome)
    return Proposal(updates, outcome, context.notes, update, integers)


def _checked_update(setup: Setup, outcome: Outcome) -> Vector | None:
    if (update := outcome.update) is None:
        return None
    if update.shape != (setup.layout.float_count,) or update.dtype != np.float32:
        raise ConfigError(f"rule {setup.rule_name!r} must return a float32 vector like one update")
    if outcome.weights is not None and not np.any(outcome.weights) and not update.any():
        return None
    return update
