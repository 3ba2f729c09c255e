"""Toy patients of three hospitals, which differ in size and in age."""

import torch
from torch import Tensor, nn

import fedserve

FEATURES, SIZES, AGES = 12, (3000, 1500, 800), (-0.5, 0.0, 0.7)
RISKS = torch.linspace(-1, 2, FEATURES)


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(FEATURES, 16), nn.Tanh(), nn.Linear(16, 2))


def patients(count: int, age: float = 0.0) -> tuple[Tensor, Tensor]:
    inputs = torch.randn(count, FEATURES)
    inputs[:, -1] += age
    return inputs, (inputs @ RISKS + 0.5 * torch.randn(count) > 0).long()


def make_task() -> fedserve.Task:
    return fedserve.Task(make_model(), validation=patients(400))
