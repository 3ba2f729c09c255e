"""SCAFFOLD (Karimireddy et al., 2020), with every site's control variate kept by the server.

A site so keeps no state, and its variate changes only with an update that the rule has used.
"""

from collections.abc import Sequence
from statistics import median_low
from types import ModuleType

import numpy as np

from fedserve.engine.memory import RoundMemory
from fedserve.engine.propose import Proposal
from fedserve.engine.setup import Setup
from fedserve.engine.state import Contribution, Floats32, StoredVectors
from fedserve.kernels.base import Row, Vector

_MEAN, _SITES = "scaffold/mean", "scaffold/sites"
_LONGEST = 3.0
"""Times the round's median. The rule judges updates, and cannot see a false `step_sum`."""
_FARTHEST = 2.0
"""Times the median distance from the result of a rule that gives no weights."""

NOT_APPLIED = (
    "the run has scaffold = true, but no site applies its correction. A site that uses no "
    "torch.optim optimiser must call round_.correct(learning_rate) after each step"
)


def _key(client: str) -> str:
    return f"scaffold/site/{client}"


def correction(vectors: StoredVectors, client: str, size: int) -> Floats32:
    """c − cᵢ. A site that has no variate yet is taken to be like the others."""
    return _difference(vectors.get(_MEAN), vectors.get(_key(client)), size, np)


def _difference(mean: Vector | None, own: Vector | None, size: int, xp: ModuleType) -> Vector:
    return xp.zeros(size, np.float32) if own is None or mean is None else mean - own


def update_variates(setup: Setup, memory: RoundMemory, proposal: Proposal) -> None:
    size, xp, mean = setup.layout.parameter_count, setup.backend.xp, memory.recall(_MEAN)
    if not (fresh := _fresh_variates(setup, memory, mean, proposal)):
        return
    variates = setup.backend.matrix(list(fresh.values()))
    lengths = np.sqrt(variates.squared_norms)
    bound, known = _LONGEST * median_low(lengths), memory.get(_SITES)
    sites = 0 if known is None else int(known[0])
    total = xp.zeros(size) if mean is None else xp.multiply(mean, float(sites), dtype=np.float64)
    for client, variate, length in zip(fresh, variates.rows, lengths, strict=True):
        if length > bound:
            variate *= np.float32(bound / length)
        total += variate
        if (earlier := memory.recall(_key(client))) is None:
            sites += 1
        else:
            total -= earlier
        memory.keep(_key(client), variate)
    memory.keep(_MEAN, (total / sites).astype(np.float32))
    memory[_SITES] = np.array([sites], np.float32)


def _fresh_variates(
    setup: Setup, memory: RoundMemory, mean: Vector | None, proposal: Proposal
) -> dict[str, Row]:
    """The finite ones, by client."""
    sent = [each for each in _used(setup, proposal) if each.step_sum and not each.staleness]
    if not sent:
        return {}
    size, xp, fresh = setup.layout.parameter_count, setup.backend.xp, {}
    updates = setup.backend.matrix([each.row[:size] for each in sent])
    for each, update in zip(sent, updates.rows, strict=True):
        own = memory.recall(_key(each.client_id))
        with np.errstate(over="ignore", invalid="ignore"):
            variate = update / np.float32(-each.step_sum) - _difference(mean, own, size, xp)
        if xp.isfinite(variate).all():
            fresh[each.client_id] = updates.held_alike(variate)
    return fresh


def _used(setup: Setup, proposal: Proposal) -> Sequence[Contribution]:
    outcome, sent = proposal.outcome, [each.sent for each in proposal.updates]
    if outcome.weights is not None:
        is_used = np.asarray(outcome.weights) > 0
    else:  # such as the median: it has followed all but the f farthest
        rows = setup.backend.matrix([each.row for each in sent])
        distances = np.sqrt(rows.squared_distances_to(outcome.update))
        kept = max(1, len(sent) - setup.f)
        is_used = distances <= min(np.sort(distances)[kept - 1], _FARTHEST * median_low(distances))
    return [each for row, each in enumerate(sent) if is_used[row] and row not in outcome.excluded]
