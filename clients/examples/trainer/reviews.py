"""A small BERT, from scratch, that tells praise from blame in toy sentences."""

import random
from collections.abc import Mapping
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.data import StackDataset

import fedserve

FILLER = ["the", "film", "meal", "hotel", "was", "really", "quite", "today"]
VERDICTS = [["awful", "dull", "poor"], ["superb", "lovely", "great"]]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FILLER, *VERDICTS[0], *VERDICTS[1]]
tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(WORDS)})


def make_model() -> nn.Module:
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.BertConfig(vocab_size=len(WORDS), num_attention_heads=2, **sizes)
    return transformers.BertForSequenceClassification(config)


def reviews(seed: int) -> tuple[Mapping[str, Tensor], Tensor]:
    chance, labels = random.Random(seed), torch.arange(200) % 2
    texts = [
        " ".join([*chance.sample(FILLER, chance.randint(1, 5)), chance.choice(VERDICTS[label])])
        for label in labels
    ]
    return tokenizer(texts, padding=True, return_tensors="pt"), labels


def train(
    model: nn.Module, tokens: Mapping[str, Tensor], labels: Tensor, config: Mapping[str, Any]
) -> None:
    with TemporaryDirectory() as scratch:
        quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
        arguments = transformers.TrainingArguments(scratch, **quiet, **config)
        dataset = StackDataset(**tokens, labels=labels)
        transformers.Trainer(model, arguments, train_dataset=dataset).train()


def make_task() -> fedserve.Task:
    config = {"learning_rate": 0.003, "num_train_epochs": 1}
    return fedserve.Task(make_model(), reviews(100), train=train, config=config)
