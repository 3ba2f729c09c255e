import copy

import pytest
import torch
from torch import nn

from fedserve.seeding import seeded
from fedserve.tasks.training import train_sgd

CONFIG = {"learning_rate": 0.1, "local_epochs": 3, "batch_size": 4}


@pytest.fixture
def problem():
    with seeded(0):
        model = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 3))
        model[0].bias.requires_grad_(False)
        return model, torch.randn(18, 5), torch.randint(3, (18,))


@pytest.mark.parametrize("mu", [0, 0.5])
def test_matches_torch_sgd_on_the_proximal_objective(problem, mu):
    model, inputs, targets = problem
    reference, start = copy.deepcopy(model), copy.deepcopy(model).requires_grad_(False)
    with seeded(1):
        train_sgd(model, inputs.numpy(), targets.numpy(), CONFIG | {"prox_mu": mu})
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
    with seeded(1):
        for rows in [rows for _ in range(3) for rows in torch.randperm(18).split(4)]:
            optimizer.zero_grad()
            pairs = zip(reference.parameters(), start.parameters(), strict=True)
            drift = sum(((now - then) ** 2).sum() for now, then in pairs)
            loss = nn.functional.cross_entropy(reference(inputs[rows]), targets[rows])
            (loss + mu / 2 * drift).backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_a_diverged_model_is_given_up_after_its_epoch(problem):
    model, inputs, targets = problem
    steps = []
    model.register_forward_hook(lambda *_: steps.append(None))
    train_sgd(model, inputs * torch.nan, targets, CONFIG)
    assert len(steps) == 5


def test_no_data_changes_nothing(problem):
    model, inputs, targets = problem
    before = copy.deepcopy(model.state_dict())
    train_sgd(model, inputs[:0], targets[:0], CONFIG)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
