"""Plants a canary site in a real server, and bounds ε from below by how well the models betray it.

The canary sends either nothing or a long update in one direction, at random, for a few rounds at a
time. The attacker sees only the released models, and guesses by how far they moved that way. The
error rates' upper bounds give a lower one on μ, and so on ε (Nasr et al., 2023).
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from scipy.stats import beta, norm

import fedserve
from fedserve.engine import privatise
from fedserve.privacy.accounting import epsilon_of
from fedserve.privacy.noise import add_noise

PRIVACY = {"clip": 1.0, "noise_multiplier": 1.5, "delta": 1e-5}
ROUNDS_PER_TRIAL, CONFIDENCE = 2, 0.99
_VALUES, _CANARY_LENGTH = 32, 3.0

SABOTAGES: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "none": nullcontext,
    "half the noise": lambda: mock.patch.object(
        privatise, "add_noise", lambda values, deviation, key: add_noise(values, deviation / 2, key)
    ),
    "no clipping": lambda: mock.patch.object(
        privatise, "clip_factors", lambda lengths, _: np.ones_like(lengths)
    ),
}


class Audit(NamedTuple):
    stated: float
    lower_bound: float


def audit(sabotage: str, trials: int, noise_seed: int | None = None) -> Audit:
    random, model = np.random.default_rng(0), {"w": np.zeros(_VALUES, np.float32)}
    direction, other = np.linalg.qr(random.standard_normal((_VALUES, 2)))[0].T
    is_in, moves = random.permutation(trials) % 2 == 1, np.zeros(trials)
    run = {"clients_per_round": 2, "privacy": PRIVACY, "keep_milestones": False}
    roster = dict.fromkeys(["canary", "other"])
    with ExitStack() as stack:
        stack.enter_context(SABOTAGES[sabotage]())
        server = fedserve.Server(
            run, task=fedserve.Task(model), roster=roster, stepped=True, noise_seed=noise_seed
        )
        stack.enter_context(server)
        sites = [stack.enter_context(fedserve.Client(server.address, name)) for name in roster]
        for trial in range(trials):
            before = server.weights()["w"]
            for _ in range(ROUNDS_PER_TRIAL):
                server.open_round()
                updates = _CANARY_LENGTH * direction * is_in[trial], other
                for site, update in zip(sites, updates, strict=True):
                    round_ = site.receive(model)
                    assert round_
                    round_.submit(1, update)
                server.close_round()
            moves[trial] = (server.weights()["w"] - before) @ direction
        stated = server.history()[ROUNDS_PER_TRIAL - 1].epsilon
    assert stated
    guesses = moves > ROUNDS_PER_TRIAL * PRIVACY["clip"] / len(roster) / 2  # fixed in advance
    rates = (_upper_bound(wrong) for wrong in (guesses[~is_in], ~guesses[is_in]))
    mu = max(0.0, -sum(norm.ppf(rate) for rate in rates))
    return Audit(stated, epsilon_of(float(mu) ** 2, PRIVACY["delta"]))


def _upper_bound(errors: Any) -> float:
    """Clopper and Pearson's, on their rate."""
    count = int(errors.sum())
    return float(beta.ppf((1 + CONFIDENCE) / 2, count + 1, max(1, len(errors) - count)))
