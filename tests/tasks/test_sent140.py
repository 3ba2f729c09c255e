import csv

import numpy as np
import pytest
import torch

from fedserve.tasks.sent140_files import tokenise
from tests.tasks.data_checks import (
    cache_folder,  # noqa: F401
    load,
    refusal,
    write_leaf,
)

TWEETS = [
    (f"user{i % 3}", f'{"Great" if i % 2 else "awful"} café, "day{i}" {"!" * (i // 2)}', i % 2)
    for i in range(40)
]


def write_csv(path, tweets=TWEETS, **dialect):
    with path.open("w", newline="", encoding="latin-1") as file:
        rows = ([4 * label, 1, "date", "NO_QUERY", user, text] for user, text, label in tweets)
        csv.writer(file, **dialect).writerows(rows)
    return path


def texts(task, examples):
    words = [*task.model.words, "_"]
    return sorted(" ".join(words[token] for token in row) for row in examples.inputs)


def test_tokens():
    assert tokenise("@Bob It's GREAT... :-) no;2") == [
        *["Bob", "It's", "GREAT"],
        *"...",
        "no",
        ";",
        "2",
    ]
    assert len(tokenise("a " * 40)) == 25


def test_tweets_are_padded_on_the_right_and_test_words_are_unknown(tmp_path):
    task, data = load("sent140", write_csv(tmp_path / "training.csv"))
    assert (data.train.size, task.validation.size, data.test.size) == (33, 3, 4)
    assert sorted(data.groups) == ["user0", "user1", "user2"]
    assert sum(word.startswith("day") for word in task.model.words) == 33
    for text in texts(task, data.test):
        assert text.split()[1:4] == ["café", ",", "_"]
        assert text.endswith("_")
    positive = data.train.inputs[:, 0] == task.model.words.index("Great")
    assert np.array_equal(data.train.targets, positive)
    assert task.model(torch.as_tensor(data.test.inputs)).shape == (4, 2)


def test_leaf_json_gives_the_same_as_the_csv(tmp_path):
    by_user = sorted(TWEETS, key=lambda tweet: tweet[0])
    users = {user: ([], []) for user, _, _ in by_user}
    for user, text, label in by_user:
        users[user][0].append(["1", "date", "NO_QUERY", user, text, "training"])
        users[user][1].append(label)
    task, data = load("sent140", write_leaf(tmp_path / "all_data.json", users))
    csv_task, csv_data = load("sent140", write_csv(tmp_path / "a.csv", by_user, delimiter=";"))
    assert texts(task, data.train) == texts(csv_task, csv_data.train)


def test_a_repeated_tweet_counts_once(tmp_path):
    task, data = load("sent140", write_csv(tmp_path / "a.csv", TWEETS * 3))
    assert data.train.size + task.validation.size + data.test.size == 40


def test_users_and_vocabulary_size_keep_the_commonest(tmp_path):
    task, data = load("sent140", write_csv(tmp_path / "a.csv"), users=1, vocabulary_size=1)
    assert list(data.groups) == ["user0"]
    assert task.model.words == ["!"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,1,date,user,text", "line 1: expected 6 values"),
        ("0,1,d,q,u,a\n1,1,d,q,u,b", "line 2: the polarity must be 0, 2 or 4, not '1'"),
        ('0,1,d,q,u,"cut o', "not valid CSV"),
        ("", "no tweets"),
    ],
)
def test_a_bad_csv_is_refused(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    assert message in refusal("sent140", tmp_path)


def test_the_real_samples(samples):
    task, data = load("sent140", samples, users=50_000)
    assert 47_500 < data.train.size + task.validation.size + data.test.size <= 48_020
    assert len(task.model.words) == 10_000
    assert 0.5 < task.validation.targets[:500].mean() < 0.7  # though the file is sorted by label
    task, data = load("sent140", samples / "sent140-leaf-keep3.json.xz", users=2000)
    assert 1170 < len(data.groups) <= 1186
