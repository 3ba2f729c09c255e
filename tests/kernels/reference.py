"""The primitives in plain float64 NumPy, and how closely a back end must match them."""

import numpy as np

# What a handful of float32 roundings may cost, relative to the values and among subnormals.
FLOAT32_ERROR = 1e-6
PRODUCT_ERROR = 1e-4
SUBNORMAL_ERROR = 16 * float(np.finfo(np.float32).smallest_subnormal)


def assert_within(actual, expected, allowed):
    assert actual.shape == expected.shape
    wrong = ~(np.abs(actual - expected) <= allowed)
    first = tuple(np.argwhere(wrong)[0]) if wrong.any() else None
    assert first is None, f"at {first}: {actual[first]} instead of {expected[first]}"


def check_mean(actual, values):
    """`actual` is the column means of `values`."""
    assert actual.dtype == np.float32
    allowed = FLOAT32_ERROR * np.abs(values).mean(axis=0) + SUBNORMAL_ERROR
    assert_within(actual, values.mean(axis=0), allowed)


def check_trimmed_mean(actual, rows, trim):
    check_mean(actual, np.sort(rows, axis=0)[trim : len(rows) - trim].astype(np.float64))


def check_mean_around_median(actual, rows, keep):
    ordered = np.sort(rows, axis=0).astype(np.float64)
    lower, upper = ordered[(len(rows) - 1) // 2], ordered[len(rows) // 2]
    # Measured from the nearer middle value: the same order, without rounding a far-off median.
    distance = np.maximum(lower - ordered, ordered - upper)
    nearest = np.argsort(distance, axis=0, kind="stable")[:keep]
    check_mean(actual, np.take_along_axis(ordered, nearest, axis=0))


def check_weighted_sum(actual, rows, weights):
    check_mean(actual, len(rows) * np.asarray(weights, np.float64)[:, None] * rows)


def check_squared_distances(actual, rows, others):
    """`actual[i, j]` is between `others[i]` and `rows[j]`."""
    exact = rows.astype(np.float64)
    expected = np.array([np.square(exact - other).sum(axis=1) for other in others])
    assert actual.dtype == np.float64
    assert_within(actual, expected, PRODUCT_ERROR * expected)


def check_dot_products(actual, rows, others):
    exact, other = rows.astype(np.float64), others.astype(np.float64)
    scale = np.outer(np.linalg.norm(other, axis=1), np.linalg.norm(exact, axis=1))
    assert actual.dtype == np.float64
    assert_within(actual, other @ exact.T, PRODUCT_ERROR * scale)
