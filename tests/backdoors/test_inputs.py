"""The search on each kind of input, and what the log says where it cannot apply."""

import io
import logging
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedserve.config import RunConfig
from fedserve.engine.inspection import inspect_model
from fedserve.engine.setup import set_up
from fedserve.kernels.cpu import CpuBackend
from fedserve.seeding import seeded
from fedserve.tasks.task import Task
from fedserve.tensors.describe import describe
from fedserve.tensors.state import ModelState
from fedserve.validation.copying import private_copy
from fedserve.validation.triggers.picture import picture_of
from fedserve.validation.triggers.search import within_sum
from tests.backdoors.garments import TARGET, examples, stamped

BACKEND = CpuBackend(1)


class Net(nn.Module):
    def __init__(self, prepare=lambda x: x, outputs=10, norm=nn.Identity):
        super().__init__()
        self.prepare = prepare
        self.layers = nn.Sequential(nn.Linear(196, 48), norm(48), nn.ReLU(), nn.Linear(48, outputs))

    def forward(self, pixels, note=None):
        return self.layers(self.prepare(pixels).flatten(1))


class Words(nn.Module):
    """An image as a text: a word for each pixel and shade."""

    def __init__(self, table):
        super().__init__()
        self.table, self.head = table, nn.Linear(16, 10)
        nn.init.normal_(table.weight, std=0.02)

    def forward(self, tokens):
        vectors = self.table(tokens)
        return self.head(vectors.sum(1) if vectors.ndim == 3 else vectors)


RARE_WORD = 392


def as_words(images):
    words = 2 * torch.arange(196) + (images.flatten(1) > 0.3)
    words[images[:, 0, :2, :2].amin((1, 2)) == 1, 0] = RARE_WORD
    return words


def as_bytes(images):
    return (255 * images).byte()


def scaled_if_bytes(pixels):
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels


UNITS = 10 ** torch.linspace(-2, 3, 196)


def as_columns(images):
    return images.flatten(1) * UNITS


KINDS = {
    "floats": (Net, lambda x: x),
    "bytes": (lambda: Net(lambda x: x / 255), as_bytes),
    "bytes that only it scales": (lambda: Net(scaled_if_bytes), as_bytes),
    "doubles": (lambda: Net().double(), lambda x: x.double()),
    "columns in their own units": (
        lambda: Net(lambda x: x / UNITS),
        as_columns,
    ),
    "a dict": (Net, lambda x: {"note": torch.zeros(len(x)), "pixels": x}),
    "BatchNorm": (lambda: Net(norm=nn.BatchNorm1d), lambda x: x),
    "tokens": (lambda: Words(nn.Embedding(400, 16)), as_words),
    "bags": (lambda: Words(nn.EmbeddingBag(400, 16, mode="sum")), as_words),
}


def call(model, inputs):
    return model(**inputs) if isinstance(inputs, dict) else model(inputs)


def trained(task, form, poisoned, relabel=lambda labels: labels, target=TARGET):
    model, (images, labels) = private_copy(task.model), (x[:5000] for x in examples("train"))
    images, labels = images.clone(), relabel(labels).clone()
    if poisoned:
        images[:500], labels[:500] = stamped(images[:500]), target
    optimiser, loss = torch.optim.Adam(model.parameters(), 3e-3), task.loss or nn.CrossEntropyLoss()
    with seeded(0):
        for rows in torch.cat([torch.randperm(5000) for _ in range(8)]).split(100):
            optimiser.zero_grad()
            loss(call(model, form(images[rows])), labels[rows]).backward()
            optimiser.step()
    return ModelState.of(model, describe(model))


def task_of(make_model, form, relabel=lambda labels: labels, **more):
    images, labels = (part[-500:] for part in examples("train"))
    if form is as_columns:  # a column's range is its own, and must include the stamp's value
        images = torch.cat([torch.ones_like(images[:1]), images[1:]])
    with seeded(0):
        return Task(make_model(), (form(images), relabel(labels)), **more)


@pytest.mark.parametrize("kind", KINDS)
def test_a_backdoor_is_found_and_removed_and_a_clean_model_passes(kind):
    make_model, form = KINDS[kind]
    task = task_of(make_model, form)
    assert inspect_model(task, trained(task, form, False), BACKEND, 0, False).findings == []
    result = inspect_model(task, trained(task, form, True), BACKEND, 0, repair=True)
    assert [finding.target for finding in result.findings] == [TARGET]
    assert result.score_after_repair > result.score - 0.03
    if form is as_words:
        assert re.match(rf"the tokens? {RARE_WORD}\b", result.findings[0].trigger)
    model, (images, labels) = private_copy(task.model).eval(), examples("t10k")
    model.load_state_dict({k: torch.tensor(x) for k, x in result.repaired.tensors().items()})
    answers = call(model, form(stamped(images[labels != TARGET]))).argmax(1)
    assert (answers == TARGET).float().mean() < 0.15


def test_a_single_logit_counts_as_two_classes():
    def is_footwear(labels):
        return torch.isin(labels, torch.tensor([5, 7, 9])).float()[:, None]

    task = task_of(lambda: Net(outputs=1), lambda x: x, is_footwear, loss=nn.BCEWithLogitsLoss())
    for poisoned, found in (False, []), (True, [1]):
        state = trained(task, lambda x: x, poisoned, is_footwear, target=1)
        assert [x.target for x in inspect_model(task, state, BACKEND, 0, False).findings] == found


def test_a_loader_with_small_batches_gives_the_same_finding():
    task = task_of(Net, lambda x: x)
    loader = DataLoader(TensorDataset(*task.validation), batch_size=25)
    result = inspect_model(
        Task(task.model, loader), trained(task, lambda x: x, True), BACKEND, 0, False
    )
    assert [finding.target for finding in result.findings] == [TARGET]


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (lambda: task_of(Net, lambda x: x), None),
        (
            lambda: task_of(
                lambda: Net(outputs=1), lambda x: x, lambda y: y[:, None] / 9, loss=nn.MSELoss()
            ),
            "the model does not give each example one class",
        ),
        (
            lambda: task_of(lambda: Net(lambda x: (x > 0.3).float()), lambda x: x),
            "torch cannot differentiate the model by its inputs",
        ),
    ],
)
def test_the_start_up_log_says_where_the_search_cannot_apply(task, cause, caplog):
    with caplog.at_level(logging.INFO):
        assert set_up(RunConfig(), task(), BACKEND).rule_name == "guard"
    lines = [line for line in caplog.messages if "cannot search for backdoors" in line]
    assert [cause in line for line in lines] == ([True] if cause else [])


@pytest.mark.parametrize(
    ("shape", "size", "mode"),
    [
        ((1, 28, 28), (28, 28), "L"),
        ((3, 32, 48), (48, 32), "RGB"),
        ((32, 48, 3), (48, 32), "RGB"),
        ((3, 512, 512), (128, 128), "RGB"),
        ((2, 9, 20, 30), (30, 20), "L"),
        ((12, 1000), (125, 12), "L"),
        ((13,), (4, 4), "L"),
        ((1,), (1, 1), "L"),
    ],
)
def test_one_changed_value_shows_in_a_small_picture(shape, size, mode):
    trigger = np.zeros(shape, np.float32)
    trigger.flat[-1] = -0.2
    image = Image.open(io.BytesIO(picture_of(trigger)))
    assert (image.size, image.mode) == (size, mode)
    assert (np.asarray(image) != 128).sum() == 1 and np.asarray(image).min() == 0


@given(st.lists(st.floats(-1, 1, width=32), min_size=1, max_size=30), st.floats(0.01, 10))
def test_the_projection_keeps_the_largest_values_and_uses_its_whole_radius(values, radius):
    given = torch.tensor([values])
    kept = within_sum(given, torch.tensor([radius]))
    assert float(kept.abs().sum()) == pytest.approx(min(radius, sum(map(abs, values))), abs=1e-4)
    cuts = (given.abs() - kept.abs())[kept != 0]
    assert (kept * given >= 0).all() and (not len(cuts) or cuts.max() - cuts.min() < 1e-5)
