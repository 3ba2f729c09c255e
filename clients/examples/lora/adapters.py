"""A frozen pretrained encoder with low-rank adapters (LoRA), which tells praise from blame."""

from collections.abc import Mapping
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import fedserve

BASE = "sentence-transformers/all-MiniLM-L6-v2"
VERDICTS = [["awful", "dull", "a waste", "terrible"], ["superb", "lovely", "a joy", "great"]]
tokenizer = AutoTokenizer.from_pretrained(BASE)


def make_model() -> nn.Module:
    encoder = AutoModelForSequenceClassification.from_pretrained(BASE, num_labels=2)
    return get_peft_model(encoder, LoraConfig(task_type="SEQ_CLS", r=4))


def reviews(*subjects: str) -> tuple[Mapping[str, Tensor], Tensor]:
    texts = [f"The {s} was {word}." for words in VERDICTS for s in subjects for word in words]
    labels = torch.arange(2).repeat_interleave(len(texts) // 2)
    return tokenizer(texts, padding=True, return_tensors="pt"), labels


def train(
    model: nn.Module, tokens: Mapping[str, Tensor], labels: Tensor, config: Mapping[str, Any]
) -> None:
    optimizer = torch.optim.Adam(model.train().parameters(), lr=config["learning_rate"])
    for _ in range(3):
        optimizer.zero_grad()
        model(**tokens, labels=labels).loss.backward()
        optimizer.step()


def make_task() -> fedserve.Task:
    validation = reviews("play", "room", "service")
    return fedserve.Task(make_model(), validation, train=train, config={"learning_rate": 0.005})
