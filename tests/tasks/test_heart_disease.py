import numpy as np
import pytest
import torch

from tests.tasks.data_checks import cache_folder, load, refusal  # noqa: F401

HOSPITALS = ["cleveland", "hungarian", "switzerland", "va"]


@pytest.fixture
def folder(tmp_path):
    for index, hospital in enumerate(HOSPITALS):
        rows = [f"{40 + 8 * index + i},1,4,?,0,0,2,165,1,.5,?,?,?,{i % 5}\n" for i in range(8)]
        (tmp_path / f"processed.{hospital}.data").write_text("".join(rows + rows[:1]))
    return tmp_path


def test_features_and_labels(folder):
    task, data = load("heart-disease", folder)
    assert list(data.groups) == HOSPITALS
    assert (data.train.size, task.validation.size, data.test.size) == (22, 2, 8)
    ages = np.rint(data.train.inputs[:, 0] * 10 + 55)
    assert np.array_equal(data.train.targets, ages % 8 % 5 > 0)
    assert ages[data.groups["va"]].min() >= 64
    # Neither the missing pressure nor the cholesterol of 0 counts as a measurement.
    assert data.train.inputs[0, 1:].tolist() == [
        0,
        0,
        1,
        -0.5,
        0,
        1,
        0,
        0,
        0,
        1,
        1,
        0,
        0,
        0,
        1,
        0,
        1,
    ]


def test_a_file_as_a_spreadsheet_saves_it(folder):
    before = load("heart-disease", folder)[1]
    path = folder / "processed.va.data"
    header = "Age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num\n"
    text = header + path.read_text().replace(",", ", ") + ",,,\n\n"
    path.unlink()
    (folder / "Processed.VA.data").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert np.array_equal(load("heart-disease", folder)[1].train.inputs, before.train.inputs)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("60,1,4,140,200,0,2,165,1,1,?,?,?,?", "line 1: num cannot be '?'"),
        ("60,1,7,140,200,0,2,165,1,1,?,?,?,1", "cp cannot be '7'"),
        ("nan,1,4,140,200,0,2,165,1,1,?,?,?,1", "age cannot be 'nan'"),
        ("60,1,4", "expected 14"),
        ("", "processed.va.data is empty"),
    ],
)
def test_a_bad_row_is_named(folder, row, message):
    (folder / "processed.va.data").write_text(row)
    assert message in refusal("heart-disease", folder)


def test_the_real_hospitals_can_be_learnt(samples):
    task, data = load("heart-disease", samples)
    assert data.train.size + task.validation.size + data.test.size == 918  # two are listed twice
    torch.manual_seed(0)
    task.train(task.model, *data.train, {**task.config, "local_epochs": 5})
    predicted = task.model(torch.as_tensor(data.test.inputs)).argmax(1).numpy()
    assert (predicted == data.test.targets).mean() > 0.72
