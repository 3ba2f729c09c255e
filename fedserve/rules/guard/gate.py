"""Decides which of a round's updates may take part in the fit."""

from dataclasses import dataclass, field

import numpy as np

from fedserve.kernels.base import Floats, UpdateMatrix
from fedserve.rules.base import RoundContext
from fedserve.rules.guard import records
from fedserve.rules.guard.objective import Objective
from fedserve.rules.guard.records import Mark
from fedserve.rules.guard.reference import Reference
from fedserve.rules.trusted import claimed_sizes, enrolled_sizes

_CEILING = 4.0
_SMALLEST_ANCHOR = 0.5
_PEERS = 3
# Honest sites with unusual data can stay this far over the margin, round after round.
_NEAR_MISS = 1.35


@dataclass
class Screening:
    ratios: Floats
    """Each norm over what the client's size should give."""
    limit: float
    marks: list[Mark]
    reasons: dict[int, str] = field(default_factory=dict)
    """Row -> why it is left out."""

    @property
    def admitted(self) -> list[int]:
        return [row for row in range(len(self.marks)) if row not in self.reasons]

    @property
    def shrink(self) -> Floats:
        """What brings each update within the limit."""
        return self.limit / np.maximum(self.ratios, self.limit)


def gate_limit(ratios: Floats, skew: float, margin: float) -> float:
    """The largest ratio allowed. Short updates cannot lower it below the server's own figure."""
    anchors = ratios[ratios >= _SMALLEST_ANCHOR]
    anchor = float(anchors.min()) if len(anchors) else 0.0
    return min(margin * max(anchor, skew), _CEILING * skew)


def screen(
    parameters: UpdateMatrix,
    context: RoundContext,
    objective: Objective,
    reference: Reference,
    sizes: Floats,
    histories: list[str],
    margin: float,
) -> Screening:
    ratios = np.sqrt(parameters.squared_norms) / reference.expected_norms(sizes)
    limit = gate_limit(ratios, reference.skew, margin)
    marks = [Mark.GATED if ratio > limit else Mark.CLEAN for ratio in ratios]
    inside = [row for row, mark in enumerate(marks) if mark is Mark.CLEAN]
    opposed = _opposed(parameters, inside, objective, reference)
    for row in opposed:
        marks[row] = Mark.OPPOSED

    # A claim to more data earns a test, and nothing else.
    claims_more = (enrolled_sizes(context) == 0) & (claimed_sizes(context) > margin * sizes)
    over = (ratios > limit) & (ratios <= _CEILING * reference.skew)
    near = over & (ratios <= _NEAR_MISS * margin)
    peers = [row for row in inside if row not in opposed]
    tested = np.flatnonzero(over & ~near & claims_more).tolist()
    for row in [*np.flatnonzero(near), *_like_large_sites(parameters, tested, peers, objective)]:
        marks[row] = Mark.LARGE

    screening = Screening(ratios, limit, marks)
    for row, mark in enumerate(marks):
        record = records.extended(histories[row], mark)
        if mark is Mark.GATED or (mark is Mark.LARGE and not records.is_large_site(record)):
            hint = "; if it does hold more data, enrol its size" if claims_more[row] else ""
            screening.reasons[row] = (
                f"its update is {ratios[row]:.3g} times as long as its size should give, "
                f"and the limit is {limit:.3g}{hint}"
            )
        elif mark is Mark.OPPOSED:
            screening.reasons[row] = "its update undoes training"
        elif records.is_excluded(record):
            screening.reasons[row] = (
                f"its update was too long in {record.count(Mark.GATED)} of its last "
                f"{len(record)} rounds"
            )
    return screening


def _opposed(
    parameters: UpdateMatrix, rows: list[int], objective: Objective, reference: Reference
) -> list[int]:
    """Rows that move the model's length the other way from the server's own training.

    Training on true labels steadily grows most classifiers' weights; false labels and reversed
    updates shrink them. The loss alone misses this, since in any one round a reversed update
    is as good as another at cancelling the honest clients' noise.
    """
    if not rows:
        return []
    inside, model = parameters.take(rows), objective.model[: parameters.d]
    model_norm = np.sqrt(parameters.backend.matrix([model]).squared_norms[0])
    lengths = np.sqrt(parameters.squared_norms[rows]) * model_norm
    cosines = np.divide(inside.matvec(model), lengths, out=np.zeros(len(rows)), where=lengths > 0)
    against = reference.against_growth(cosines, parameters.d)
    if (
        not against.any()
        or objective.loss(inside.weighted_sum(against / against.sum())) < objective.before
    ):
        return []
    return [row for row, flagged in zip(rows, against, strict=True) if flagged]


def _like_large_sites(
    parameters: UpdateMatrix, rows: list[int], peers: list[int], objective: Objective
) -> list[int]:
    """Rows whose own model is no worse, for its length, than those of the longest peers.

    More steps lengthen an update along directions that the loss barely feels. Boosting
    lengthens it along all of them, and the loss then grows with the square.
    """
    if not rows:
        return []
    norms = np.sqrt(parameters.squared_norms)

    def harm(row: int) -> float:
        return (objective.loss(parameters.rows[row]) - objective.before) / float(norms[row])

    longest = sorted((row for row in peers if norms[row]), key=lambda row: -norms[row])[:_PEERS]
    harms = [value for value in map(harm, longest) if np.isfinite(value)] or [0.0]
    # While longer still means better, the two kinds differ little: ask for more.
    allowed = np.median(harms) if np.median(harms) > 0 else min(harms)
    return [row for row in rows if harm(row) <= allowed]
