"""Decides how much each update counts, whatever its sender claims."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low

import numpy as np

from fedserve.config import RunConfig
from fedserve.engine.state import Contribution

MEDIAN_MULTIPLE = 10


@dataclass(frozen=True)
class Weighed:
    sent: Contribution
    examples: int
    """The count to use."""


def weigh(config: RunConfig, contributions: Sequence[Contribution]) -> list[Weighed]:
    """In buffered mode counts are ignored, and stale rows are scaled down in place (FedBuff)."""
    if config.buffer_size:
        for sent in contributions:
            if sent.staleness:
                row = sent.row
                row *= np.float32((1 + sent.staleness) ** -0.5)
    if config.weighting == "equal" or config.buffer_size or not contributions:
        return [Weighed(sent, 1) for sent in contributions]
    return list(map(Weighed, contributions, _capped_examples(contributions)))


def _capped_examples(contributions: Sequence[Contribution]) -> list[int]:
    """Each count, up to the site's enrolled size or else ten times the round's median count."""
    claims = [min(sent.examples, sent.enrolled_examples or sent.examples) for sent in contributions]
    bound = MEDIAN_MULTIPLE * median_low(claims)
    return [
        claim if sent.enrolled_examples else min(claim, bound)
        for claim, sent in zip(claims, contributions, strict=True)
    ]
