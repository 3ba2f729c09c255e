"""Reads Sentiment140's tweets, from the official CSV or LEAF's JSON, as rows of word numbers."""

import re
from collections.abc import Iterator
from pathlib import PurePath

import numpy as np

from fedserve.errors import DataError
from fedserve.tasks import leaf
from fedserve.tasks.cache import Arrays
from fedserve.tasks.sources import Files, Source
from fedserve.tasks.tables import read_rows

LENGTH = 25
_COLUMNS = ("polarity", "id", "date", "query", "user", "text")
_LABELS = {"0": 0, "2": 0, "4": 1}  # as in LEAF, neutral counts as not positive
_TOKEN = re.compile(r"[\w']+|[.,!?;]")


def tokenise(text: str) -> list[str]:
    return _TOKEN.findall(text)[:LENGTH]


def _select(names: list[PurePath]) -> list[PurePath]:
    tables = [name for name in names if name.suffix.lower() == ".csv"]
    training = [name for name in tables if name.name.lower().startswith("training.")]
    divided = [name for name in leaf.select(names) if leaf.part_of(name)]
    return divided or training or leaf.select(names) or tables


def _tweets(name: PurePath, content: bytes) -> Iterator[tuple[str, str, int]]:
    """User, text and label."""
    if name.suffix.lower() == ".csv":
        for place, (polarity, *_, user, text) in read_rows(name, content, _COLUMNS):
            if (label := _LABELS.get(polarity.removesuffix(".0"))) is None:
                raise DataError(f"{place}: the polarity must be 0, 2 or 4, not {polarity!r}")
            yield user, text, label
        return
    for account in leaf.read_users(name, content, classes=2):
        for fields, label in zip(account.inputs, account.labels, strict=True):
            if not (isinstance(fields, list) and len(fields) > 4 and isinstance(fields[4], str)):
                raise DataError(f"{name}: an x of user {account.name!r} has no text at index 4")
            yield account.name, fields[4], label


def _parse(files: Files) -> Arrays:
    numbers: dict[str, int] = {}
    # Keyed by their words, since a repeated tweet could be both trained and tested on.
    tweets: dict[tuple[int, ...], tuple[str, int, bool]] = {}
    for name, content in sorted(files):
        is_test = leaf.part_of(name) == "test"
        for user, text, label in _tweets(name, content):
            words = tuple(numbers.setdefault(word, len(numbers)) for word in tokenise(text))
            tweets.setdefault(words, (user, label, is_test))
    if not tweets:
        raise DataError("there are no tweets")
    tokens = np.full((len(tweets), LENGTH), len(numbers), np.int32)
    for row, words in zip(tokens, tweets, strict=True):
        row[: len(words)] = words
    users, labels, in_test = zip(*tweets.values(), strict=True)
    return {
        "tokens": tokens,
        "words": np.frombuffer("\n".join(numbers).encode(), np.uint8),
        "users": np.array(users),
        "labels": np.array(labels, np.int64),
        "is_test": np.array(in_test),
    }


SOURCE = Source(
    task="sent140",
    archives=("trainingandtestdata*.zip", "sentiment140*.zip", "sent140*.tar*"),
    select=_select,
    parse=_parse,
    fetch="http://cs.stanford.edu/people/alecmgo/trainingandtestdata.zip",
)
"""`tokens` index the lines of `words`; the number after the last one pads."""
