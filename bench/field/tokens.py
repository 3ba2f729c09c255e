"""Text with LoRA, and embeddings of which each site trains its own rows."""

import copy
from functools import cache
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

from bench.field.problem import Problem, carve, cosine, make_task, other_classes
from fedserve.seeding import seeded
from fedserve.tasks import sent140
from fedserve.tasks.dataset import Examples
from fedserve_lab import partitions

_WORDS, _WIDTH, _RANK, _PRETRAINING = 3000, 32, 4, 28_000


class _Adapted(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.layer = layer
        self.down = nn.Linear(layer.in_features, _RANK, bias=False)
        self.up = nn.Linear(_RANK, layer.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(x) + 2 * self.up(self.down(x))


class _Encoder(nn.Module):
    """One attention block."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_WORDS + 1, _WIDTH, padding_idx=_WORDS)
        self.embedding.weight.data *= 0.1
        self.attend: nn.Module = nn.Linear(_WIDTH, 3 * _WIDTH)
        self.mix: nn.Module = nn.Linear(_WIDTH, _WIDTH)
        self.head = nn.Linear(_WIDTH, 2)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        queries, keys, values = self.attend(x).chunk(3, dim=-1)
        x = x + functional.scaled_dot_product_attention(queries, keys, values)
        return self.head(self.mix(x).relu().mean(1))


@cache
def _pretrained(samples: Path) -> tuple[_Encoder, Examples]:
    """An encoder, and the tweets that it has not seen."""
    data = sent140.make_task(0, samples, 1, users=10**6, vocabulary_size=_WORDS).data().train
    tweets = Examples(data.inputs[:, :16].astype(np.int64), data.targets)
    seen, unseen = carve(tweets, [_PRETRAINING], np.random.default_rng(0).permutation(data.size))
    with seeded(0):
        task = make_task(_Encoder(), seen, "adamw", 0.01, 128)
        assert task.train
        task.train(task.model, *seen, task.config)
    return task.model, unseen


def text_lora(random: Generator, samples: Path | None) -> Problem:
    assert samples
    encoder, tweets = _pretrained(samples)
    model = copy.deepcopy(encoder).requires_grad_(False)
    assert isinstance(model.attend, nn.Linear) and isinstance(model.mix, nn.Linear)
    model.attend, model.mix = _Adapted(model.attend), _Adapted(model.mix)
    model.head = nn.Linear(_WIDTH, 2)
    validation, test, train, _ = carve(tweets, [200, 4000, 1000], random.permutation(tweets.size))
    sites = list(map(train.take, partitions.by_dirichlet(train.targets, 2, 4, 3, random)))
    other_vocabulary = random.permutation(_WORDS + 1)
    task = make_task(model, validation, "adamw", 5e-3, 32)
    return Problem(
        task, sites, [test], 20, other_classes(2), other_vocabulary.take, 2, None, True, cosine
    )


def embeddings(random: Generator, samples: Path | None) -> Problem:
    """Digits as bags of (pixel, shade) tokens, in a vocabulary of each site's own."""
    pixels, labels = load_digits(return_X_y=True)
    count, words = 8, 128
    order = random.permutation(len(labels))
    owner = np.argsort(order) % count
    tokens = owner[:, None] * words + 2 * np.arange(64) + (pixels > 6)
    validation, test, train = carve(Examples(tokens, labels), [160, 480], order)
    sites = [train.take(np.arange(site, train.size, count)) for site in range(count)]
    model = nn.EmbeddingBag(count * words, 10, mode="sum")
    nn.init.normal_(model.weight, std=0.01)
    task = make_task(model, validation, "adamw", 0.02, 16)
    return Problem(task, sites, [test], 20, other_classes(10), lambda tokens: tokens ^ 1, 10)
