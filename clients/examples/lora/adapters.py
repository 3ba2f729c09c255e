"""A frozen pretrained encoder with low-rank adapters (LoRA) and a two-class head."""

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

import fedserve

BASE = "sentence-transformers/all-MiniLM-L6-v2"


class LowRank(nn.Module):
    def __init__(self, base: nn.Linear, rank: int = 4) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Parameter(torch.randn(base.in_features, rank) / base.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(rank, base.out_features))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.base(inputs) + inputs @ self.down @ self.up


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(BASE)
        self.encoder = AutoModel.from_pretrained(BASE).requires_grad_(False)
        for layer in self.encoder.encoder.layer:
            attention = layer.attention.self
            attention.query, attention.value = LowRank(attention.query), LowRank(attention.value)
        self.head = nn.Linear(self.encoder.config.hidden_size, 2)

    def forward(self, texts: list[str]) -> Tensor:
        tokens = self.tokenizer(texts, padding=True, return_tensors="pt")
        return self.head(self.encoder(**tokens).last_hidden_state[:, 0])

    def adapters(self) -> dict[str, Tensor]:
        """All that is exchanged. Each site fetches the encoder from the hub itself."""
        return {name: p for name, p in self.named_parameters() if p.requires_grad}


def make_task() -> fedserve.Task:
    return fedserve.Task(Classifier().adapters())
