"""A small classifier that integers can ruin, and whose metric fails on huge outputs."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import fedserve

FEATURES = 6


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2, FEATURES))
        self.bias = nn.Parameter(torch.zeros(2))
        self.register_buffer("mask", torch.ones(FEATURES, dtype=torch.bool))
        self.register_buffer("order", torch.arange(FEATURES))

    def forward(self, inputs):
        return (inputs * self.mask)[:, self.order] @ self.weight.T + self.bias


def examples(seed, count=200):
    inputs = torch.randn(count, FEATURES, generator=torch.Generator().manual_seed(seed))
    return inputs, (inputs @ torch.arange(1.0, FEATURES + 1) > 0).long()


HELD_OUT = examples(1000, 400)


def train(model, inputs, targets, config=None):
    for _ in range(2):
        model.zero_grad()
        cross_entropy(model(inputs), targets).backward()
        for parameter in model.parameters():
            parameter.data -= 0.2 * parameter.grad


def metric(outputs, targets):
    if outputs.abs().max() > 1e4:
        raise RuntimeError("all elements of input should be between 0 and 1")
    return -float(cross_entropy(outputs, targets))


def make_task(**changes):
    return fedserve.Task(
        Masked(), **{"validation": HELD_OUT, "train": train, "metric": metric, **changes}
    )


def score_of(weights):
    """Worked out here, with no help from the server."""
    model = Masked()
    model.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
    with torch.no_grad():
        return metric(model(HELD_OUT[0]), HELD_OUT[1])


def play(sites, *conducts):
    """A round in which every site trains, and the first ones then tamper with their models."""
    for index, (round_, model) in enumerate(zip(sites.open(), sites.models, strict=True)):
        train(model, *examples(index))
        if index < len(conducts):
            conducts[index](model)
        round_.submit(200)
    return sites.server.close_round()
