"""FLTrust (Cao et al., 2021): trust is agreement with the server's own update."""

import numpy as np

from fedserve.kernels.base import UpdateMatrix
from fedserve.rules.base import Outcome, RoundContext, Rule, Trainer
from fedserve.rules.parameters import whole
from fedserve.rules.trusted import claimed_sizes, enrolled_sizes, mix, parameters_of

# An update shorter than this share of the server's has no direction worth scaling up.
_NEGLIGIBLE = 1e-12
_ASSUMED_AT_LEAST, _ASSUMED_AT_MOST = 1000, 100_000


class FLTrust(Rule):
    name = "fltrust"
    needs = "recipe"

    def __init__(self, *, root_examples: int = 100) -> None:
        self.root_examples = whole("root_examples", root_examples, least=1)

    def aggregate(self, updates: UpdateMatrix, context: RoundContext) -> Outcome:
        trainer, backend = context.validator, updates.backend
        assert isinstance(trainer, Trainer)
        # The same root set every round, repeated until it takes as many steps as a client does.
        everything = np.random.default_rng(context.seed % 2**64).permutation(len(trainer.strata))
        size = int(min(_usual_size(context, trainer), trainer.most_examples or np.inf))
        root = np.resize(everything[: self.root_examples], size)
        own = trainer.train(context.model, root, int(context.random().integers(2**31)))
        if backend.first_non_finite(own) is not None:
            return Outcome(None, self.name, alert="the server's own training diverged")

        parameters = parameters_of(updates, context)
        own = own[: parameters.d]
        own_norm = float(np.sqrt(backend.matrix([own]).squared_norms[0]))
        norms = np.sqrt(parameters.squared_norms)
        usable = (norms > _NEGLIGIBLE * own_norm) & (own_norm > 0)
        norms = np.where(usable, norms, np.inf)
        trust = np.maximum(0, parameters.matvec(own) / norms / (own_norm or 1))
        if not trust.any():
            zero = backend.xp.zeros(updates.d, np.float32)
            return Outcome(zero, self.name, weights=trust, scores=trust)
        weights = trust / trust.sum() * own_norm / norms
        buffers = None
        if parameters.d < updates.d:  # statistics have no length to match, so take their median
            buffers = updates.take(np.flatnonzero(trust)).columns(parameters.d, updates.d).median()
        update = mix(parameters, weights, buffers)
        return Outcome(update, self.name, weights=weights, scores=trust)


def _usual_size(context: RoundContext, trainer: Trainer) -> float:
    """It sets the length of every update, so no group short of all the clients may raise it."""
    typical = trainer.client_examples
    if typical is None:
        floor = min(len(trainer.strata), _ASSUMED_AT_LEAST)
        typical = int(np.clip(claimed_sizes(context).min(), floor, _ASSUMED_AT_MOST))
    enrolled = enrolled_sizes(context)
    return float(np.median(np.where(enrolled > 0, enrolled, max(1, typical))))
