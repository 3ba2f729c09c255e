"""The default without validation data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fedserve
from fedserve.kernels.cpu import CpuBackend
from fedserve.rules.base import RoundContext
from fedserve.rules.screened_mean import ScreenedMean

D = 400


def honest(n, noise=1.0):
    random = np.random.default_rng(n)
    return (1 + noise * random.standard_normal((n, D))).astype(np.float32)


def screened(rows, claims=None, enrolled=None, parameter_count=None, notes=None):
    counts = np.array(claims or enrolled or [1] * len(rows), float)
    ids = list(map(str, range(len(rows))))
    context = RoundContext(ids, counts, enrolled, parameter_count=parameter_count)
    context.notes = {} if notes is None else notes
    return ScreenedMean().aggregate(CpuBackend(1).matrix(rows), context)


@pytest.mark.parametrize("n", [1, 2, 3, 10, 200])
@pytest.mark.parametrize("noise", [0, 1e-4, 1, 30])
def test_it_is_the_mean_when_all_is_well(n, noise):
    rows = honest(n, noise)
    assert_allclose(fedserve.aggregate(rows, rule="screened-mean"), rows.mean(axis=0), atol=1e-4)


def test_rows_that_one_site_alone_trains_are_learnt():
    rows = np.kron(np.eye(8), np.ones(50)).astype(np.float32)
    assert_allclose(screened(rows).update, 1 / 8)


@pytest.mark.parametrize("power", [0, 0.5])
def test_enrolled_sizes_are_weights_whether_or_not_lengths_grow_with_them(power):
    sizes = [100, 100, 300, 900, 2000]
    rows = (honest(5) * np.array(sizes)[:, None] ** power).astype(np.float32)
    assert_allclose(screened(rows, enrolled=sizes).weights, np.array(sizes) / sum(sizes))


def test_a_claimed_count_buys_no_weight_and_no_length():
    rows = honest(5)
    rows[0] *= 4
    outcome = screened(rows, claims=[1600, 100, 100, 100, 100])
    pulls = outcome.weights * np.linalg.norm(rows, axis=1)
    assert 0 < pulls[0] < 1.6 * pulls[1]
    assert screened(rows, claims=[10**9, 100, 100, 100, 100]).weights[0] == 0


@pytest.mark.parametrize(("n", "f"), [(3, 1), (4, 1), (10, 4), (300, 90)])
@pytest.mark.parametrize("factor", [-1, -5, 1e6, 1e30])
def test_a_minority_that_stands_out_is_left_out_with_a_reason(n, f, factor):
    rows = honest(n, 0.3)
    rows[:f] *= factor
    outcome = screened(rows)
    assert sorted(outcome.excluded) == list(range(f))
    assert_allclose(outcome.update, rows[f:].mean(axis=0), atol=1e-5)


def test_a_hostile_majority_of_one_round_is_known_by_the_rounds_before():
    notes, rows = {}, honest(10)
    for _ in range(3):
        screened(rows, notes=notes)
    attacked = np.vstack([1000 * honest(7), rows[7:]])
    assert sorted(screened(attacked, notes=notes).excluded) == list(range(7))
    assert not screened(1000 * rows, notes=notes).excluded  # as under a new learning rate


def test_colluders_who_send_one_update_count_once():
    rows = honest(10, 3)
    rows[:3] = rows[3:].mean(axis=0) + 0.5 * rows[3:].std(axis=0)
    assert_allclose(screened(rows).weights, [1 / 24] * 3 + [1 / 8] * 7)


def test_an_update_that_cancels_the_others_is_left_out():
    rows = honest(3, 30)
    rows[0] = -rows[1:].sum(axis=0)
    assert screened(rows).excluded == {0: "its update opposes the others"}


def test_buffers_are_bounded_apart_from_the_parameters():
    rows = honest(5)
    rows[0, -10:] = 1e9
    outcome = screened(rows, parameter_count=D - 10)
    assert np.abs(outcome.update[-10:]).max() < 3
    assert_allclose(outcome.update[:-10], rows[:, :-10].mean(axis=0), atol=1e-5)
