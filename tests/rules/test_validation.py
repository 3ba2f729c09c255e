"""Validators over the kinds of task that users write."""

import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

from fedserve import ConfigError, Task
from fedserve.config import RunConfig
from fedserve.engine.setup import set_up
from fedserve.rules.base import Trainer
from fedserve.tasks.training import train_sgd
from fedserve.tensors.describe import describe
from fedserve.tensors.state import ModelState
from tests.rules.federation import BACKEND, blobs, flat, make_task, validator_for

SOME = np.arange(100)


def accuracy(task):
    inputs, targets = (torch.as_tensor(part) for part in task.validation)
    return (task.model.eval()(inputs.float()).argmax(1) == targets).double().mean().item()


def test_the_default_metric_is_accuracy_whatever_types_numpy_chose():
    inputs, targets = blobs(300, seed=5)
    task = make_task(batch_norm=True, validation=(inputs.astype(float), targets.astype("u1")))
    assert validator_for(task).score(flat(task)) == pytest.approx(accuracy(task))


def test_the_users_model_and_random_numbers_are_left_alone():
    task = make_task(batch_norm=True)
    before, generator = flat(task), torch.get_rng_state()
    validator = validator_for(task)
    validator.score(before + 1)
    validator.gradient(before + 1, SOME)
    first = validator.train(before, SOME, seed=3)
    assert torch.equal(generator, torch.get_rng_state())
    assert_array_equal(flat(task), before)
    assert task.model.training
    torch.rand(1)
    assert_array_equal(validator.train(before, SOME, seed=3), first)
    assert (validator.train(before, SOME, seed=4) != first).any()


def test_the_gradient_is_the_slope_of_the_loss():
    task = make_task(batch_norm=True)
    validator, model = validator_for(task), flat(task)
    gradient = validator.gradient(model, SOME)
    rise = validator.loss(model + 0.01 * gradient, SOME) - validator.loss(
        model - 0.01 * gradient, SOME
    )
    assert rise / 0.02 == pytest.approx(gradient @ gradient, rel=0.02)
    assert not gradient[describe(task.model).parameter_count :].any()


def refuses(outputs, targets):
    raise ValueError("Input contains NaN")


@pytest.mark.parametrize(
    ("changes", "scale"),
    [({}, 1e30), ({}, np.inf), ({"metric": refuses}, 1), ({"metric": lambda *_: math.nan}, 1)],
)
def test_a_model_that_cannot_be_scored_ranks_last(changes, scale):
    task = make_task(**changes)
    assert validator_for(task).score(flat(task) * np.float32(scale)) == -math.inf


def test_a_metric_sees_all_outputs_at_once():
    task = make_task(metric=lambda outputs, targets: len(outputs) + len(targets))
    assert validator_for(task).score(flat(task)) == 1200


def test_a_regression_is_scored_by_its_loss():
    inputs = torch.randn(50, 3)
    model, data = nn.Linear(3, 1), (inputs, inputs[:, :1] * 2)
    task = Task(model, data, loss=nn.functional.mse_loss, train=train_sgd)
    validator = validator_for(task)
    assert isinstance(validator, Trainer) and set(validator.strata) == {0, 1}
    assert validator.score(flat(task)) == pytest.approx(-task.loss(model(inputs), data[1]).item())
    lossless = validator_for(Task(model, data, metric=lambda *_: 1, train=train_sgd))
    assert not isinstance(lossless, Trainer)


def test_a_numpy_model_is_scored_with_its_current_integers_and_exact_doubles():
    seen = {}
    model = {"w": np.zeros(2), "steps": np.array(0)}
    validator = validator_for(Task(model, evaluate=lambda model: seen.update(model) or 1.0))
    state = ModelState.of({"w": np.array([1 + 1e-12, 2]), "steps": np.array(7)}, describe(model))
    validator.set_state(state)
    assert validator.score(state.floats + np.float32(1)) == 1
    assert_allclose(seen["w"], [2 + 1e-12, 3], rtol=1e-15)
    assert seen["steps"] == 7 and not model["w"].any()


class Viewing(nn.Module):
    """`view` fails on activations in `channels_last`."""

    def __init__(self):
        super().__init__()
        self.conv, self.dense = nn.Conv2d(3, 4, 3), nn.Linear(16, 2)

    def forward(self, images):
        return self.dense(self.conv(images).view(len(images), -1))


@pytest.mark.parametrize(
    "model", [Viewing(), nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 2))]
)
def test_convolutions_score_as_they_do_for_the_user(model):
    random = torch.Generator().manual_seed(0)
    task = Task(model, (torch.randn(99, 3, 4, 4, generator=random), torch.arange(99) % 2))
    assert validator_for(task).score(flat(task)) == pytest.approx(accuracy(task))


def test_tied_and_frozen_weights():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 3), nn.Linear(3, 5, bias=False))
    model[2].weight = model[0].weight
    model[1].requires_grad_(False)
    tokens = torch.arange(100) % 5
    task = Task(model, (tokens, tokens), train=train_sgd, config=make_task().config)
    validator, start = validator_for(task), flat(task)
    update = validator.train(start, SOME, seed=0)
    assert len(update) == 15
    assert validator.loss(start + update, SOME) < validator.loss(start, SOME)


INPUTS, TARGETS = blobs(20, seed=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"validation": (INPUTS, TARGETS[:5])}, "20 inputs and 5 targets"),
        ({"validation": (INPUTS[:0], TARGETS[:0])}, "0 inputs"),
        ({"validation": INPUTS}, r"must be \(inputs, targets\)"),
        ({"validation": (INPUTS, TARGETS.astype(str))}, "class numbers from 0"),
        ({"validation": (INPUTS * np.nan, TARGETS)}, "NaN"),
        ({"validation": (INPUTS[:, :7], TARGETS)}, "fails on its validation inputs"),
        ({"validation": (INPUTS, TARGETS + 1)}, "class numbers from 0"),
        ({"model": {"w": np.zeros(3)}}, "set `evaluate`"),
    ],
)
def test_bad_tasks_are_refused_at_once(changes, message):
    with pytest.raises(ConfigError, match=message):
        set_up(RunConfig(), make_task(**changes), BACKEND)
