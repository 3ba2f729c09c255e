"""Named inputs that trip up careless kernels. Each maker takes a generator, n and d."""

import numpy as np

LARGEST = float(np.finfo(np.float32).max)


def normal(rng, n, d):
    return rng.standard_normal((n, d), dtype=np.float32)


def _with_first_row_scaled(scale):
    def make(rng, n, d):
        rows = normal(rng, n, d)
        rows[0] = np.sign(rows[0]) * scale
        return rows

    return make


def _colluders(rng, n, d):
    rows = normal(rng, n, d)
    rows[: n // 2] = 50 * rows[0]
    return rows


def _two_clusters(rng, n, d):
    """Tight groups far apart, so that no one centre keeps every pair from cancelling."""
    centres = 1000 * normal(rng, 2, d)
    return centres[np.arange(n) % 2] + 1e-3 * normal(rng, n, d)


INPUTS = {
    "normal": normal,
    "zeros": lambda rng, n, d: np.zeros((n, d)),
    "signed zeros": lambda rng, n, d: rng.choice([-0.0, 0.0], (n, d)),
    "constant": lambda rng, n, d: np.full((n, d), 0.1),
    "ties": lambda rng, n, d: rng.integers(-2, 3, (n, d)),
    "ascending": lambda rng, n, d: np.sort(normal(rng, n, d), axis=0),
    "descending": lambda rng, n, d: np.sort(normal(rng, n, d), axis=0)[::-1],
    "sparse": lambda rng, n, d: normal(rng, n, d) * (rng.random((n, d)) < 0.05),
    "nearly identical": lambda rng, n, d: 1000 + 1e-3 * normal(rng, n, d),
    "two clusters": _two_clusters,
    "colluders": _colluders,
    "a row of 1e30": _with_first_row_scaled(1e30),
    "a row of 3e38": _with_first_row_scaled(3e38),
    "all near the largest": lambda rng, n, d: rng.choice([-LARGEST, LARGEST, 3e38], (n, d)),
    "tiny": lambda rng, n, d: 1e-30 * normal(rng, n, d),
    "mixed scales": lambda rng, n, d: normal(rng, n, d) * 10.0 ** rng.integers(-20, 20, (n, 1)),
}


def make_rows(name, n, d, seed=0):
    return np.ascontiguousarray(INPUTS[name](np.random.default_rng(seed), n, d), dtype=np.float32)
