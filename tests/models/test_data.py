"""Validation data in every form scores, and trains, as the plain tensors do."""

import weakref
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
)

import fedserve
from fedserve.validation import data, held_out
from tests.engine.masked import HELD_OUT, examples
from tests.rules.federation import flat, validator_for
from tests.server.harness import federation

X, Y = HELD_OUT
LEFT, RIGHT = X[:, :2], X[:, 2:]


class Joining(nn.Linear):
    """Takes its six features whole or in two parts."""

    def __init__(self):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            super().__init__(6, 2)

    def forward(self, left, right=None):
        return super().forward(left if right is None else torch.cat([left, right], 1))


def train(model, inputs, targets, config=None):
    if isinstance(inputs, dict):
        inputs = [inputs[key] for key in ("left", "right", "image") if key in inputs]
    outputs = model(*inputs) if isinstance(inputs, list | tuple) else model(inputs)
    model.zero_grad()
    cross_entropy(outputs, targets).backward()
    torch.optim.SGD(model.parameters(), lr=0.3).step()


class Made(Dataset):
    def __init__(self, make, size=400):
        self.make, self.size = make, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.make(index)


class Stream(IterableDataset):
    def __init__(self, *columns):
        self.columns = columns

    def __iter__(self):
        return zip(*self.columns, strict=True)


class Halved(TensorDataset):
    def __getitem__(self, index):
        inputs, target = super().__getitem__(index)
        return inputs / 2, target


def mapped_file(folder):
    np.save(folder / "x.npy", X.numpy())
    return np.load(folder / "x.npy", mmap_mode="r"), Y.numpy()


def among_wrong_ones():
    both = TensorDataset(torch.cat([X, X]), torch.cat([Y, 1 - Y]))
    return DataLoader(both, 50, sampler=SubsetRandomSampler(torch.arange(400)))


FORMS = {
    "lists of numbers": lambda _: (X.tolist(), Y.tolist()),
    "a list of tensors": lambda _: [list(X), list(Y)],
    "a mapped file": mapped_file,
    "a tuple of inputs": lambda _: ((LEFT, RIGHT.numpy()), Y),
    "a list of inputs": lambda _: ([LEFT, RIGHT], Y),
    "three tensors": lambda _: (LEFT, RIGHT, Y),
    "a dict of inputs": lambda _: ({"right": RIGHT, "left": LEFT}, Y),
    "one dict": lambda _: {"left": LEFT, "right": RIGHT, "id": list(map(str, Y)), "labels": Y},
    "a list of examples": lambda _: list(zip(X, Y, strict=True)),
    "a TensorDataset": lambda _: TensorDataset(LEFT, RIGHT, Y),
    "a TensorDataset that transforms": lambda _: Halved(2 * X, Y),
    "a Dataset of NumPy": lambda _: Made(lambda i: (X[i].double().numpy(), np.uint8(Y[i]))),
    "a Dataset of tuples": lambda _: Made(lambda i: ((LEFT[i], RIGHT[i]), int(Y[i]))),
    "a Dataset of dicts": lambda _: Made(lambda i: {"image": X[i], "label": Y[i]}),
    "a DataLoader": lambda _: DataLoader(TensorDataset(X, Y), 7, shuffle=True, drop_last=True),
    "a DataLoader's sampler": lambda _: among_wrong_ones(),
    "a DataLoader's collate_fn": lambda _: DataLoader(
        range(400), 9, collate_fn=lambda i: (X[i], Y[i])
    ),
    "a stream": lambda _: Stream(X, Y),
    "a DataLoader on a stream": lambda _: DataLoader(Stream(LEFT, RIGHT, Y), 32),
    "a stream of batches": lambda _: DataLoader(Stream(X.split(30), Y.split(30)), batch_size=None),
}


def two_rounds(validation, rule):
    task = fedserve.Task(Joining(), validation, train=train)
    with federation(3, Joining, task, rule=rule) as sites:
        for _ in range(2):
            for index, (round_, model) in enumerate(zip(sites.open(), sites.models, strict=True)):
                train(model, *examples(index))
                round_.submit(200)
            record = sites.server.close_round()
        return record.validation_score, sites.server.weights()["weight"]


@pytest.mark.parametrize("rule", ["guard", "ensemble", "fltrust", "median"])
@pytest.mark.parametrize("form", FORMS)
def test_a_run_is_the_same_whatever_form_its_data_has(form, rule, tmp_path):
    score, weight = two_rounds(FORMS[form](tmp_path), rule)
    plain_score, plain_weight = two_rounds(HELD_OUT, rule)
    assert score == plain_score
    np.testing.assert_allclose(weight, plain_weight, atol=1e-5)


def test_a_dataset_is_never_held_whole(monkeypatch):
    def example(index):
        inputs = X[index % 400].clone()
        alive.append(weakref.ref(inputs))
        alive[:] = [reference for reference in alive if reference() is not None]
        counts.append(len(alive))
        return inputs, Y[index % 400]

    def watched(model, inputs, targets, config):
        counts.append(len(inputs))
        train(model, inputs, targets)

    def metric(outputs, targets):
        counts.append(len(outputs))
        return (outputs.argmax(1) == targets).double().mean()

    alive, counts = [], []
    monkeypatch.setattr(data, "MOST_BYTES_HELD", 3200)
    monkeypatch.setattr(held_out, "MOST_BYTES_HELD", 3200)
    task = fedserve.Task(Joining(), Made(example, 2000), metric, train=watched)
    with federation(3, Joining, task) as sites:
        for index, (round_, model) in enumerate(zip(sites.open(), sites.models, strict=True)):
            train(model, *examples(index))
            round_.submit(5000)
        record = sites.server.close_round()
        sites.open()
    assert max(counts) <= 256
    accuracy = (sites.models[0](X).argmax(1) == Y).double().mean().item()
    assert (record.rule, record.validation_score) == ("guard", pytest.approx(accuracy))


Heads = namedtuple("Heads", "kind size")


@pytest.mark.parametrize("pack", [Heads, lambda kind, size: {"kind": kind, "size": size}])
@pytest.mark.parametrize("as_dataset", [False, True])
def test_outputs_and_targets_may_be_structured(pack, as_dataset):
    class TwoHeads(Joining):
        def forward(self, inputs):
            return pack(super().forward(inputs), inputs @ self.weight[0])

    def loss(outputs, targets):
        kind, size = outputs.values() if isinstance(outputs, dict) else outputs
        return cross_entropy(kind, targets["kind"]) + mse_loss(size, targets["size"])

    targets = {"kind": Y, "size": X.sum(1)}
    rows = Made(lambda i: (X[i], {name: values[i] for name, values in targets.items()}))
    task = fedserve.Task(TwoHeads(), rows if as_dataset else (X, targets), loss=loss, train=print)
    validator, expected = validator_for(task), loss(task.model(X), targets)
    assert validator.score(flat(task)) == pytest.approx(-expected.item())
    expected.backward()
    slope = torch.cat([task.model.bias.grad, task.model.weight.grad.flatten()])
    np.testing.assert_allclose(validator.gradient(flat(task), np.arange(400)), slope, atol=1e-5)


def test_texts_and_ragged_targets_stay_lists():
    class Reading(Joining):
        def forward(self, texts):
            return [{"length": len(text) + self.bias[:1]} for text in texts]

    def metric(outputs, targets):
        return sum(float(x["length"]) - len(y) for x, y in zip(outputs, targets, strict=True))

    texts = ["x" * (index % 5) for index in range(200)]
    task = fedserve.Task(Reading(), (texts, [torch.ones(len(text), 4) for text in texts]), metric)
    assert validator_for(task).score(flat(task)) == pytest.approx(
        200 * task.model.bias[0].item(), rel=1e-4
    )


def test_missing_labels_are_fine_if_the_loss_masks_them():
    def loss(outputs, targets):
        return mse_loss(outputs[~targets.isnan()], targets[~targets.isnan()])

    task = fedserve.Task(Joining(), (X, LEFT.where(LEFT > 0, torch.nan)), loss=loss)
    with federation(3, Joining, task) as sites:
        assert sites.play([0.1] * 3).validation_score < 0
