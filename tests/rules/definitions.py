"""The rules as their papers define them, in plain float64 loops."""

import numpy as np
from scipy.optimize import minimize


def krum_scores(rows, f):
    neighbours = max(1, len(rows) - f - 2)
    return [
        sum(
            sorted(((row - other) ** 2).sum() for j, other in enumerate(rows) if j != i)[
                :neighbours
            ]
        )
        for i, row in enumerate(rows)
    ]


def multi_krum(rows, f, m):
    return rows[np.argsort(krum_scores(rows, f), kind="stable")[:m]].mean(axis=0)


def bulyan(rows, f):
    left, picked = list(rows), []
    while len(picked) < len(rows) - 2 * f:
        picked.append(left.pop(np.argmin(krum_scores(left, f))))
    return around_median(picked, len(rows) - 4 * f)


def clipped(rows, radius):
    return np.array([row * min(1, radius / (np.linalg.norm(row) or 1e-300)) for row in rows])


def mixed(rows, f):
    def nearest(row):
        return np.argsort(((rows - row) ** 2).sum(axis=1), kind="stable")[: len(rows) - f]

    return np.array([rows[nearest(row)].mean(axis=0) for row in rows])


def adaptively_clipped(rows, f):
    norms = sorted(map(np.linalg.norm, rows), reverse=True)
    return clipped(rows, norms[2 * f * (len(rows) - f) // len(rows)])


def around_median(rows, keep):
    return [
        np.mean(sorted(column, key=lambda v: (abs(v - np.median(column)), v))[:keep])
        for column in np.transpose(rows)
    ]


def total_distance(point, rows):
    return np.linalg.norm(rows - point, axis=1).sum()


def geometric_median(rows):
    return minimize(total_distance, rows.mean(axis=0), args=(rows,)).x


def _median_norm(rows):
    return np.median(np.linalg.norm(rows, axis=1))


DEFINITIONS = {
    "fedavg": lambda rows, f: rows.mean(axis=0),
    "median": lambda rows, f: np.median(rows, axis=0),
    "trimmed-mean": lambda rows, f: np.sort(rows, axis=0)[f : len(rows) - f].mean(axis=0),
    "krum": lambda rows, f: multi_krum(rows, f, 1),
    "multi-krum": lambda rows, f: multi_krum(rows, f, len(rows) - f),
    "bulyan": bulyan,
    "cge": lambda rows, f: np.mean(sorted(rows, key=np.linalg.norm)[: len(rows) - f], axis=0),
    "mean-around-median": lambda rows, f: around_median(rows, len(rows) - f),
    "clipped-mean": lambda rows, f: clipped(rows, _median_norm(rows)).mean(axis=0),
    "centered-clipping": lambda rows, f: clipped(rows, _median_norm(rows)).mean(axis=0),
}
