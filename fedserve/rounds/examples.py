"""Bounds on self-reported example counts."""

from collections.abc import Sequence
from statistics import median_low

from fedserve.rounds.assignments import Update

MEDIAN_MULTIPLE = 10


def capped_examples(updates: Sequence[Update]) -> list[int]:
    """Each count, up to the site's enrolled size or else ten times the round's median count."""
    claims = [min(u.examples, u.enrolled_examples or u.examples) for u in updates]
    bound = MEDIAN_MULTIPLE * median_low(claims)
    return [
        claim if update.enrolled_examples else min(claim, bound)
        for claim, update in zip(claims, updates, strict=True)
    ]
