"""SCAFFOLD (Karimireddy et al., 2020), with every site's control variate kept by the server.

A site so keeps no state, and its variate changes only with an update that the rule has used.
"""

from collections.abc import Sequence
from statistics import median_low

import numpy as np

from fedserve.engine.propose import Proposal
from fedserve.engine.setup import Setup
from fedserve.engine.state import Contribution, Floats32, StoredVectors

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
    return _difference(vectors.get(_MEAN), vectors.get(_key(client)), size)


def _difference(mean: Floats32 | None, own: Floats32 | None, size: int) -> Floats32:
    return np.zeros(size, np.float32) if own is None or mean is None else mean - own


def next_variates(setup: Setup, vectors: StoredVectors, proposal: Proposal) -> dict[str, Floats32]:
    """The vectors that the round changes."""
    size, backend = setup.layout.parameter_count, setup.backend
    sent = [each for each in _used(setup, proposal) if each.step_sum and not each.staleness]
    mean = vectors.get(_MEAN)
    with np.errstate(over="ignore", invalid="ignore"):
        fresh = {
            each.client_id: backend.to_host(backend.vector_of(each.row[:size]))
            / np.float32(-each.step_sum)
            - _difference(mean, vectors.get(_key(each.client_id)), size)
            for each in sent
        }
    fresh = {client: x for client, x in fresh.items() if np.isfinite(x).all()}
    if not fresh:
        return {}
    lengths = np.sqrt(backend.matrix(list(map(backend.from_host, fresh.values()))).squared_norms)
    bound, known = _LONGEST * median_low(lengths), vectors.get(_SITES)
    sites = 0 if known is None else int(known[0])
    total = np.zeros(size) if mean is None else mean * np.float64(sites)
    for (client, variate), length in zip(fresh.items(), lengths, strict=True):
        if length > bound:
            variate *= np.float32(bound / length)
        total += variate
        if (earlier := vectors.get(_key(client))) is None:
            sites += 1
        else:
            total -= earlier
    shared = {_MEAN: (total / sites).astype(np.float32), _SITES: np.array([sites], np.float32)}
    return shared | {_key(client): variate for client, variate in fresh.items()}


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
