"""The ensemble of Abyane et al.: apply whichever member's candidate validates best."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fedserve.kernels.base import Backend, UpdateMatrix, Vector, same_values
from fedserve.rules.base import Outcome, RoundContext, Rule, Validator
from fedserve.rules.memory import ResidentMemory, VectorMemory, keep, recall
from fedserve.rules.parameters import flag

DEFAULT_MEMBERS = ("fedavg", "krum", "median", "trimmed-mean")


@dataclass
class _MemberMemory(ResidentMemory):
    """Keeps two members of one kind from sharing their state."""

    vectors: VectorMemory
    label: str
    backend: Backend

    def get(self, key: str, /) -> NDArray[np.float32] | None:
        return self.vectors.get(f"{self.label}/{key}")

    def __setitem__(self, key: str, vector: NDArray[np.float32], /) -> None:
        self.vectors[f"{self.label}/{key}"] = vector

    def recall(self, key: str) -> Vector | None:
        return recall(self.vectors, f"{self.label}/{key}", self.backend)

    def keep(self, key: str, vector: Vector) -> None:
        keep(self.vectors, f"{self.label}/{key}", vector, self.backend)


class Ensemble(Rule):
    name = "ensemble"

    def __init__(self, *, members: Mapping[str, Rule], racing: bool = False) -> None:
        self.members = members
        self.matrices_kept = sum(member.matrices_kept for member in members.values())
        passing = max(member.matrix_copies - member.matrices_kept for member in members.values())
        self.matrix_copies = passing + self.matrices_kept
        self.remembers_clients = any(member.remembers_clients for member in members.values())
        needs = {member.needs for member in members.values()}
        self.needs = "recipe" if "recipe" in needs else "loss" if "loss" in needs else "validation"
        self.racing = flag("racing", racing)

    @property
    def min_updates(self) -> int:
        """A member sits out a round below its own bound, lest one absent site halt the run."""
        return min(member.min_updates for member in self.members.values())

    @property
    def min_to_resist(self) -> int:
        """One member that resists is enough, but `fedavg` and the like make no such claim."""
        claims = [max(rule.min_updates, rule.min_to_resist) for rule in self.members.values()]
        return min((claim for claim in claims if claim > 1), default=1)

    def prepare(self, validator: Validator) -> None:
        for member in self.members.values():
            member.prepare(validator)

    def propose(self, updates: UpdateMatrix, context: RoundContext) -> dict[str, Outcome]:
        """The members' outcomes; their sorts and their mean share one read of the matrix."""
        able = {
            label: rule for label, rule in self.members.items() if rule.min_updates <= updates.n
        }
        reads = [member.reads(updates.n, context) for member in able.values()]
        updates.prefetch(
            [trim for trims, _ in reads for trim in trims],
            next((weights for _, weights in reads if weights is not None), None),
            distances=any(member.uses_distances for member in able.values()),
        )
        outcomes = {}
        for label, member in able.items():
            notes = context.notes.get(label, {})
            vectors = _MemberMemory(context.vectors, label, updates.backend)
            own = replace(context, vectors=vectors, notes=notes)
            outcomes[label] = member.aggregate(updates, own)
            if notes:
                context.notes[label] = notes
        return outcomes

    def aggregate(self, updates: UpdateMatrix, context: RoundContext) -> Outcome:
        assert context.validator is not None and context.model is not None
        outcomes = self.propose(updates, context)
        distinct: dict[str, Vector] = {}
        same_as: dict[str, str] = {}
        for label, outcome in outcomes.items():
            if outcome.update is not None:
                twins = (
                    name for name, seen in distinct.items() if same_values(seen, outcome.update)
                )
                same_as[label] = next(twins, label)
                distinct.setdefault(same_as[label], outcome.update)
        if not distinct:
            return replace(next(iter(outcomes.values())), chosen=self.name)

        with np.errstate(over="ignore"):
            models = [context.model + update for update in distinct.values()]
        seed = int(context.random().integers(2**31))
        best, results = context.validator.contest(models, racing=self.racing, seed=seed)
        if results[best] == -math.inf:
            return Outcome(None, self.name, alert="no candidate model has a finite score")
        scores = {
            label: None if score == -math.inf else score
            for label, score in zip(distinct, results, strict=True)
        }
        winner = list(distinct)[best]
        return replace(
            outcomes[winner],
            chosen=winner,
            backdoors=[
                replace(backdoor, repaired=backdoor.repaired and label == winner)
                for label, outcome in outcomes.items()
                for backdoor in outcome.backdoors
            ],
            validation_score=None if self.racing else scores[winner],  # a race sees only a part
            candidates={label: scores[twin] for label, twin in same_as.items()},
        )
