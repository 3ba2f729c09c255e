import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedserve.errors import ConfigError
from fedserve_lab import partitions

TARGETS = np.random.default_rng(0).integers(0, 10, 55_000)


def assert_disjoint_cover(shards, total):
    assert np.array_equal(np.sort(np.concatenate(shards)), np.arange(total))


@pytest.mark.parametrize(("degree", "classes_held"), [(0, 10), (0.4, 6), (0.7, 4), (1, 1)])
def test_degree_sets_the_classes_per_client(degree, classes_held):
    shards = partitions.by_degree(TARGETS, 10, 100, degree, np.random.default_rng(1))
    assert len(shards) == 100
    assert_disjoint_cover(shards, len(TARGETS))
    held = [len(set(TARGETS[rows])) for rows in shards]
    assert max(held) == classes_held
    assert held.count(classes_held) >= 85  # the last clients are dealt leftovers
    assert all(520 < len(rows) < 580 for rows in shards)


@given(st.integers(2, 7), st.integers(1, 4), st.floats(0, 1), st.integers(0, 99))
def test_degree_deals_every_row_once(classes, multiple, degree, seed):
    targets = np.arange(301) % classes
    rng = np.random.default_rng(seed)
    shards = partitions.by_degree(targets, classes, classes * multiple, degree, rng)
    assert len(shards) == classes * multiple
    assert_disjoint_cover(shards, 301)


def test_degree_refuses_a_client_count_that_does_not_divide():
    with pytest.raises(ConfigError, match="multiple of 5 clients"):
        partitions.by_degree(TARGETS, 10, 7, 0.4, np.random.default_rng(0))


def test_dirichlet_is_more_skewed_at_lower_concentration():
    def share_of_largest_class(concentration):
        shards = partitions.by_dirichlet(TARGETS, 10, 100, concentration, np.random.default_rng(0))
        assert_disjoint_cover(shards, len(TARGETS))
        assert min(map(len, shards)) >= 10
        return np.mean([np.bincount(TARGETS[rows]).max() / len(rows) for rows in shards])

    assert share_of_largest_class(0.5) > 0.3 > 0.15 > share_of_largest_class(100)


def test_dirichlet_gives_up_when_clients_cannot_have_ten_examples():
    with pytest.raises(ConfigError, match="fewer clients"):
        partitions.by_dirichlet(TARGETS[:500], 10, 100, 0.5, np.random.default_rng(0))


def test_thinning_spreads_the_sizes_by_the_ratio():
    rng = np.random.default_rng(0)
    shards = partitions.at_random(10_000, 10, rng)
    thinned = partitions.thinned(shards, 20, rng)
    assert (min(map(len, thinned)), max(map(len, thinned))) == (50, 1000)
    assert all(set(kept) <= set(rows) for kept, rows in zip(thinned, shards, strict=True))
