"""FedAvg over the updates that do not stand out: the default without validation data."""

import math
from collections.abc import Sequence
from statistics import median_low
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedserve.kernels.base import Floats, UpdateMatrix
from fedserve.rules.base import Outcome, RoundContext, Rule
from fedserve.rules.clipping import clip_factors
from fedserve.rules.fedavg import NO_EXAMPLES
from fedserve.rules.trusted import believed_sizes, enrolled_sizes, mix, parameters_of

_TOO_LONG, _LONG = 3.0, 1.5  # times the median length
_TOO_FAR, _SAME, _BLURRED = 2.0, 0.1, 0.5  # times the median distance to a majority
_OPPOSED = -2 / 3  # the mean cosine with the others
_REMEMBERED_ROUNDS = 5
_LARGEST_GROUP = 64  # of rows that are compared, so that the cost grows with n and not n²


class ScreenedMean(Rule):
    name = "screened-mean"
    reads_every_row = True

    @property
    def min_to_resist(self) -> int:
        return 3

    def aggregate(self, updates: UpdateMatrix, context: RoundContext) -> Outcome:
        rows, enrolled = parameters_of(updates, context), enrolled_sizes(context)
        lengths, vouched = np.sqrt(rows.squared_norms), enrolled > 0
        # Lengths may or may not grow with size. A claimed size can spare an update, never weigh it.
        scales = [np.ones(rows.n), np.sqrt(believed_sizes(context, None)[0])]
        peers = _peers(lengths, context.notes)
        ratios = np.min([_over_median(lengths / scale, peers) for scale in scales], axis=0)
        reasons = {
            int(row): f"its update is {ratios[row]:.3g} times as long as is usual"
            for row in np.flatnonzero((ratios > _TOO_LONG) | ~peers)
        }
        shares = _or_typical(context.examples, vouched)
        order = context.random().permutation(np.flatnonzero(peers))
        for group in map(np.sort, np.array_split(order, math.ceil(len(order) / _LARGEST_GROUP))):
            own_scales = [scale[group] for scale in scales]
            odd, copies = _compare(rows.take(group), lengths[group], own_scales, context.rounding)
            reasons = {int(group[row]): reason for row, reason in odd.items()} | reasons
            shares[group] /= copies
        shares[list(reasons)] = 0
        if not shares.any():
            alert = "no update is like the others" if reasons else NO_EXAMPLES
            return Outcome(None, self.name, excluded=reasons, alert=alert)

        shares /= shares.sum()
        kept = shares > 0
        by_size = lengths / np.sqrt(_or_typical(enrolled, vouched))
        shrink = [clip_factors(x, _LONG * float(np.median(x[kept]))) for x in (lengths, by_size)]
        weights, buffers = shares * np.max(shrink, axis=0), None
        if rows.d < updates.d:
            statistics = updates.columns(rows.d, updates.d)
            norms = np.sqrt(statistics.squared_norms)
            bound = _TOO_LONG * median_low(norms[kept])
            buffers = statistics.weighted_sum(shares * clip_factors(norms, bound))
        update = mix(rows, weights, buffers)
        return Outcome(update, self.name, weights=weights, scores=ratios, excluded=reasons)


def _or_typical(counts: Floats, vouched: NDArray[np.bool_]) -> Floats:
    return np.where(vouched, counts, median_low(counts[vouched]) if vouched.any() else 1.0)


def _peers(lengths: Floats, notes: dict[str, Any]) -> NDArray[np.bool_]:
    """All, unless most lengths have leapt and some have not: a minority can be one round's most."""
    earlier, now = notes.get("lengths", []), float(median_low(lengths))
    notes["lengths"] = [*earlier, now][-_REMEMBERED_ROUNDS:]
    usual = median_low(earlier or [now])
    steady = (lengths > usual / _TOO_LONG) & (lengths < usual * _TOO_LONG)
    bound = _TOO_LONG**2 * usual
    return lengths <= (bound if now > bound and steady.any() else math.inf)


def _over_median(values: Floats, peers: NDArray[np.bool_]) -> Floats:
    usual = median_low(values[peers]) if peers.sum() > 2 else values[peers].max()
    return values / usual if usual else np.where(values > 0, np.inf, 1.0)


def _compare(
    rows: UpdateMatrix, lengths: Floats, scales: Sequence[Floats], rounding: float
) -> tuple[dict[int, str], Floats]:
    """Why some rows are odd; and of how many near copies each is one, if they are a minority."""
    n = rows.n
    if n < 3:
        return {}, np.ones(n)
    products = (lengths[:, None] ** 2 + lengths**2 - rows.squared_distances) / 2

    def remoteness(scale: Floats) -> Floats:
        scaled = lengths / scale
        squares = scaled[:, None] ** 2 + scaled**2 - 2 * products / np.outer(scale, scale)
        reach = np.sqrt(np.sort(squares.clip(min=0))[:, n // 2])
        # Among updates that all but agree, a slight difference is no sign.
        return reach / (max(median_low(reach), median_low(scaled) / (2 * _TOO_FAR)) or math.inf)

    far = np.min([remoteness(scale) for scale in scales], axis=0)
    pairs = np.outer(lengths, lengths)
    cosines = np.divide(products, pairs, out=np.zeros((n, n)), where=pairs > 0).clip(-1, 1)
    agreement = (cosines.sum(axis=1) - cosines.diagonal()) / (n - 1)
    odd = {
        int(row): "its update opposes the others" for row in np.flatnonzero(agreement < _OPPOSED)
    }
    for row in np.flatnonzero(far > _TOO_FAR).tolist():
        odd[row] = f"its update is {far[row]:.3g} times as far from the others as is usual"

    distances = np.sqrt(rows.squared_distances)
    usual = median_low(np.sort(distances)[:, n // 2])
    # Quantising sets copies apart, since each site rounds in its own way.
    blur = 2 * rounding * np.minimum.outer(lengths, lengths)
    copies = (distances <= np.minimum(np.hypot(_SAME * usual, blur), _BLURRED * usual)).sum(axis=1)
    return odd, np.where(copies <= n / 2, copies, 1.0)
