"""Seeded code is repeatable, and neither disturbs nor waits for any other."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from fedserve import seeding
from fedserve.seeding import seeded
from fedserve.seeding.private import private_generators


def draws():
    return [
        random.random(),
        random.sample(range(99), 3),
        np.random.rand(),
        np.random.permutation(9).tolist(),
        torch.rand(2).tolist(),
        torch.randn_like(torch.zeros(3)).tolist(),
        torch.randint(99, (3,)).tolist(),
        nn.Linear(2, 2).weight.tolist(),
        nn.functional.dropout(torch.ones(30), 0.5).tolist(),
        torch.multinomial(torch.ones(30), 3).tolist(),
        [batch.tolist() for batch in DataLoader(range(9), batch_size=4, shuffle=True)],
    ]


def seed_globally(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@pytest.fixture(params=[False, True], ids=["inside a host", "own process"], autouse=True)
def ours(request, monkeypatch):
    monkeypatch.setattr(seeding, "_process_is_ours", request.param)
    return request.param


def test_the_numbers_are_those_of_the_global_generators():
    seed_globally(5)
    expected = draws()
    with seeded(5):
        assert draws() == expected


def test_the_callers_generators_are_as_they_were_even_if_the_task_reseeds():
    seed_globally(1)
    expected, functions = draws(), (random.random, np.random.rand)
    seed_globally(1)
    with seeded(5):
        draws()
        seed_globally(6)
        inside = draws()
    assert draws() == expected and (random.random, np.random.rand) == functions
    seed_globally(6)
    assert draws() == inside


def test_an_inner_block_leaves_the_outer_ones_numbers_alone():
    with seeded(5):
        expected = draws(), draws()
    with seeded(5):
        first = draws()
        with seeded(6):
            assert draws() != first
        assert (first, draws()) == expected


def test_threads_that_are_inside_together_get_their_own_numbers():
    together = threading.Barrier(3)

    def interleaved(seed):
        with seeded(seed):
            return [(together.wait(30), draws())[1] for _ in range(3)]

    with ThreadPoolExecutor(3) as pool:
        got = list(pool.map(interleaved, range(3)))
    for seed in range(3):
        seed_globally(seed)
        assert got[seed] == [draws() for _ in range(3)]


def test_the_dropout_that_a_gpu_uses_draws_privately():
    def dropped(seed):
        values = torch.ones(4096, requires_grad=True)
        with private_generators(seed):
            kept = torch.native_dropout(values, 0.25, True)[0]
        kept.sum().backward()
        torch.testing.assert_close(values.grad, kept.detach())
        return kept.detach()

    before = torch.get_rng_state()
    assert torch.equal(dropped(1), dropped(1)) and not torch.equal(dropped(1), dropped(2))
    assert float(dropped(1).mean()) == pytest.approx(1, abs=0.05)
    assert torch.equal(torch.get_rng_state(), before)
