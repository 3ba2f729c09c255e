"""Hugging Face's models, on their tokenizers' output and from their own files."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import fedserve
from tests.rules.federation import flat, validator_for
from tests.server.harness import federation

transformers = pytest.importorskip("transformers")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "very"]
TEXTS = [f"{'very ' * (index % 7)}{WORDS[5 + index % 2]}" for index in range(150)]
LABELS = [index % 2 for index in range(150)]
TOKENIZER = transformers.BertTokenizer({word: index for index, word in enumerate(WORDS)})
PADDED = TOKENIZER(TEXTS, padding=True, return_tensors="pt")


def bert(head=transformers.BertForSequenceClassification):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    return head(transformers.BertConfig(vocab_size=8, num_attention_heads=2, **sizes))


def gpt():
    sizes = {"vocab_size": 8, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    )


def train(model, inputs, labels, config=None):
    model.zero_grad()
    model(**inputs, labels=labels).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.05).step()


def one_round(make, task, inputs, labels):
    with federation(3, make, task) as sites:
        for round_, model in zip(sites.open(), sites.models, strict=True):
            train(model.train(), inputs, labels)
            round_.submit(150)
        record = sites.server.close_round()
        fedserve.load_weights(model, sites.server.weights())
    assert (record.rule, record.status) == ("guard", "committed")
    return record.validation_score, model.eval()


ROWS = [{**TOKENIZER(text), "label": label} for text, label in zip(TEXTS, LABELS, strict=True)]


@pytest.mark.parametrize(
    "validation",
    [
        (PADDED, LABELS),
        (TOKENIZER(TEXTS), LABELS),
        {**PADDED, "labels": torch.tensor(LABELS)},
        ROWS,
        DataLoader(ROWS, 16, collate_fn=transformers.DataCollatorWithPadding(TOKENIZER)),
    ],
    ids=["tensors", "unpadded", "one dict", "rows", "a collator"],
)
def test_a_classifier_runs_under_guard(validation):
    def metric(outputs, targets):
        return -cross_entropy(outputs, targets)

    labels = torch.tensor(LABELS)
    task = fedserve.Task(bert(), validation, metric, train=train)
    score, model = one_round(bert, task, PADDED, labels)
    assert score == pytest.approx(-model(**PADDED, labels=labels).loss.item(), abs=1e-6)


@pytest.mark.parametrize("read", [lambda x: x, lambda x: x.logits, lambda x: x["logits"]])
def test_loss_and_metric_may_each_read_the_logits_or_get_them(read):
    def loss(outputs, targets):
        return cross_entropy(read(outputs), targets)

    def metric(outputs, targets):
        return -cross_entropy(outputs, targets)

    task = fedserve.Task(bert(), (PADDED, LABELS), metric, loss, train=train)
    validator = validator_for(task)
    expected = task.model.eval()(**PADDED, labels=torch.tensor(LABELS)).loss.item()
    assert validator.loss(flat(task), torch.arange(150).numpy()) == pytest.approx(expected)
    assert validator.score(flat(task)) == pytest.approx(-expected)


def test_a_language_model_is_scored_by_its_own_loss():
    tokens = {key: PADDED[key][:, :3] for key in ("input_ids", "attention_mask")}
    task = fedserve.Task(gpt(), {**tokens, "labels": tokens["input_ids"]}, train=train)
    score, model = one_round(gpt, task, tokens, tokens["input_ids"])
    assert score == pytest.approx(-model(**tokens, labels=tokens["input_ids"]).loss.item())


def test_a_model_that_decodes_from_its_labels():
    def t5():
        sizes = {"vocab_size": 8, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1}
        config = transformers.T5Config(**sizes, num_heads=2, decoder_start_token_id=0)
        return transformers.T5ForConditionalGeneration(config)

    tokens = {key: PADDED[key] for key in ("input_ids", "attention_mask")}
    labels = PADDED["input_ids"][:, :3].contiguous()
    score, model = one_round(t5, fedserve.Task(t5(), (tokens, labels), train=train), tokens, labels)
    assert score == pytest.approx(-model(**tokens, labels=labels).loss.item())


def test_batches_of_different_lengths_are_padded_for_the_metric():
    rows = sorted(ROWS, key=lambda row: len(row["input_ids"]))
    rows = [{**TOKENIZER.pad(row), "labels": [1] * len(row["input_ids"])} for row in rows]
    model = bert(transformers.BertForTokenClassification)
    task = fedserve.Task(model, rows, lambda outputs, targets: (targets != -100).sum())
    assert validator_for(task).score(flat(task)) == PADDED["attention_mask"].sum()


@pytest.mark.parametrize("tied", [[], [["transformer.wte.weight", "lm_head.weight"]]])
@pytest.mark.parametrize("shard_size", ["1GB", "1KB"])
def test_what_save_pretrained_writes_is_a_runs_weights(tmp_path, shard_size, tied):
    (start := gpt()).save_pretrained(tmp_path, max_shard_size=shard_size)
    run, model = {"weights": tmp_path, "tied": tied, "rounds": 1, "clients_per_round": 1}, gpt()
    with fedserve.Server(run) as server, fedserve.Client(server.address, "a") as client:
        for round_ in client.rounds(model):
            model.lm_head.weight.data += 1
            round_.submit(1)
        assert ("lm_head.weight" in server.weights()) == bool(tied)
    torch.testing.assert_close(model.transformer.wte.weight, start.lm_head.weight + 1)
