"""Sentiment140 (Go, Bhayani and Huang, 2009) with LEAF's LSTM: one client for each account."""

from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import nn

from fedserve.tasks.dataset import Examples, SimulationTask, TaskData
from fedserve.tasks.sent140_files import SOURCE
from fedserve.tasks.sources import DEFAULT_FOLDER
from fedserve.tasks.splits import divide, draw_test_rows, split, typical_size
from fedserve.tasks.training import glorot, train_sgd

_WIDTH = 100


class SentimentLstm(nn.Module):
    """Takes (count, 25) indices into `words`; `len(words)` stands for padding and other words."""

    def __init__(self, words: list[str]) -> None:
        super().__init__()
        self.words = words
        self.embedding = nn.Embedding(len(words) + 1, _WIDTH)
        self.lstm = nn.LSTM(_WIDTH, _WIDTH, num_layers=2, batch_first=True)
        self.dense1 = nn.Linear(_WIDTH, 128)
        self.dense2 = nn.Linear(128, 2)
        with torch.no_grad():
            for name, parameter in self.lstm.named_parameters():
                if name.startswith("weight"):
                    nn.init.xavier_uniform_(parameter)
                else:
                    parameter.zero_()
                if name.startswith("bias_ih"):
                    # An open forget gate, as in LEAF's cells, carries a tweet across its padding.
                    parameter[_WIDTH : 2 * _WIDTH] = 1

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        states, _ = self.lstm(self.embedding(tokens))
        return self.dense2(self.dense1(states[:, -1]))


class _Tweets(NamedTuple):
    words: list[str]
    validation: Examples
    data: TaskData


def make_task(
    seed: int = 0,
    data_dir: Path = DEFAULT_FOLDER,
    validation_size: int | None = None,
    users: Annotated[int, Field(ge=1)] = 1000,
    vocabulary_size: Annotated[int, Field(ge=1)] = 10_000,
) -> SimulationTask:
    """Keeps the `users` most active accounts, and the commonest words of their training tweets."""

    def read() -> _Tweets:
        arrays = SOURCE.load(data_dir)
        _, account, counts = np.unique(arrays["users"], return_inverse=True, return_counts=True)
        kept = np.isin(account, np.argsort(-counts, kind="stable")[:users])
        tokens, labels, is_test = (arrays[key][kept] for key in ("tokens", "labels", "is_test"))
        rows = split(
            is_test if is_test.any() else draw_test_rows(labels, 0.1), validation_size, seed
        )

        all_words = arrays["words"].tobytes().decode().splitlines()
        uses = np.bincount(tokens[rows[0]].ravel(), minlength=len(all_words) + 1)[:-1]
        common = np.argsort(-uses, kind="stable")[: min(vocabulary_size, np.count_nonzero(uses))]
        renumbered = np.full(len(all_words) + 1, len(common), np.int32)
        renumbered[common] = np.arange(len(common))
        examples = Examples(renumbered[tokens], labels)
        words = [all_words[number] for number in common]
        return _Tweets(words, *divide(examples, rows, 2, arrays["users"][kept]))

    tweets = read()
    return SimulationTask(
        model=glorot(SentimentLstm(tweets.words)),
        validation=tweets.validation,
        train=train_sgd,
        config={"learning_rate": 0.0003, "local_epochs": 1, "batch_size": 10},
        client_examples=typical_size(tweets.data),
        data=lambda: read().data,
        rounds=1000,
    )
