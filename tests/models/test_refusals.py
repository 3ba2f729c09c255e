"""What cannot work is refused before any site trains, by name and with its cure."""

import logging

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import IterableDataset

import fedserve
from fedserve.validation import sources
from tests.engine.masked import HELD_OUT
from tests.models import zoo
from tests.models.test_zoo import train
from tests.server.harness import federation

INPUTS, TARGETS = HELD_OUT
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def holding(tensor, trained=False):
    parts = {"odd": nn.Parameter(tensor)} if trained else {"buffers": {"odd": tensor}}
    return zoo.Custom(lambda self, x: x, **parts)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (zoo.lazy, "'0.bias' belongs to a lazy layer.*run one batch"),
        (lambda: zoo.mlp().to("meta"), "'0.bias'.*no plain array"),
        (lambda: torch.ao.quantization.quantize_dynamic(zoo.mlp()), "packed tensors.*before it"),
        (lambda: holding(torch.quantize_per_tensor(INPUTS, 1, 0, torch.qint8)), "'odd'.*quantised"),
        (lambda: holding(torch.eye(2).to_sparse(), True), "'odd' is sparse.*requires_grad"),
        (
            lambda: holding(torch.ones(1).to(torch.float8_e5m2), True),
            "'odd' is float8.*dense float",
        ),
        (lambda: holding(torch.sparse_coo_tensor(size=(10**6,) * 2)), "'odd'.*persistent=False"),
        (lambda: holding(torch.tensor([-torch.inf]), True), "'odd' holds NaN or infinity"),
        (lambda: holding(torch.tensor([torch.nan])), "'odd' holds NaN.*`frozen`"),
        (lambda: {"w": np.ones(1), "words": np.array(["a"])}, "'words'.*not numbers"),
        (lambda: {"w": np.ones(1), "bias": 0.5}, "'bias' is a float, not an array"),
        (lambda: {"a.b": np.ones(1), "a": {"b": np.ones(1)}}, "both named 'a.b'"),
        (lambda: {"generator": zoo.mlp()}, "'generator' is a whole Sequential.*ModuleDict"),
        (lambda: np.ones(3), "dict or list of arrays, not a ndarray"),
    ],
)
def test_a_model_that_cannot_be_federated(make, message):
    with (
        pytest.raises(fedserve.ConfigError, match=message),
        fedserve.Server(task=fedserve.Task(make())),
    ):
        pass


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield INPUTS[0], 1


class Unreadable:
    def __len__(self):
        return 300

    def __getitem__(self, index):
        if index == 250:
            raise FileNotFoundError("scan-250.dcm")
        return INPUTS[index], TARGETS[index]


def reaching_back():
    class Registry:
        model = zoo.mlp()

    Registry.model.register_forward_hook(lambda _, __, x: x + Registry.model[-1].bias)
    return Registry.model


class Singleton(nn.Sequential):
    def __deepcopy__(self, memo):
        return self


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"loss": lambda outputs, y: outputs.logits},
            "`loss` fails.*logits.*mean loss as a tensor",
        ),
        ({"loss": lambda x, y: cross_entropy(x, y).item()}, "gradient of the task's `loss`"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "`loss` fails.*mean loss"),
        ({"metric": lambda outputs, y: {"accuracy": 1}}, "`metric` fails.*one number"),
        ({"evaluate": lambda model: (0.3, 0.9)}, "`evaluate` fails.*one number"),
        ({"train": lambda model, data: None}, r"`train` fails.*\(model, inputs, targets, config\)"),
        ({"train": lambda *given: given[3]["rate"]}, "`train` fails.*KeyError: 'rate'"),
        ({"train": lambda _, *rest: train(zoo.mlp(), *rest[:2])}, "`train` changes nothing"),
        ({"validation": ({"a": INPUTS, "b": INPUTS}, TARGETS)}, r"model\(\*\*inputs\)"),
        ({"validation": {"pixels": INPUTS}}, "targets under one of labels"),
        ({"validation": ({"a": INPUTS, "b": INPUTS[:3]}, TARGETS)}, "3 inputs and 400 targets"),
        ({"validation": 5}, r"must be \(inputs, targets\)"),
        ({"validation": Unreadable()}, "cannot be read: FileNotFoundError: scan-250.dcm"),
        ({"validation": Endless()}, "a stream of more than 1,000 examples"),
        ({"model": reaching_back()}, "still uses the original's '2.bias'"),
        ({"model": Singleton(*zoo.mlp())}, "cannot make one.*shares its weights"),
    ],
)
def test_a_task_whose_code_would_fail_in_a_round(changes, message, monkeypatch):
    monkeypatch.setattr(sources, "MAX_STREAMED_EXAMPLES", 1000)
    fields = {"model": zoo.mlp(), "validation": HELD_OUT, "train": lambda *x: train(*x[:3])}
    with (
        pytest.raises(fedserve.ConfigError, match=message),
        fedserve.Server(task=fedserve.Task(**fields | changes)),
    ):
        pass


def deaf():
    model = zoo.mlp()
    model.load_state_dict = lambda state: None
    return model


def untied():
    return zoo.mlp(nn.Tanh(), nn.Linear(6, 6))


@pytest.mark.parametrize(
    ("on_server", "at_site", "message"),
    [
        (zoo.mlp, deaf, "'0.weight' does not hold the values that `load_state_dict` was given"),
        (zoo.tied, untied, "'0.weight' and '2.weight' are one tensor in the run's model.*tie"),
        (untied, zoo.tied, "'0.weight' and '2.weight' are one tensor in this model.*untie"),
        (zoo.mlp, lambda: [np.ones(1)], "has 1 arrays, but the run's model has 4"),
    ],
)
def test_a_site_whose_model_would_not_be_the_runs(on_server, at_site, message):
    with (
        federation(1, at_site, fedserve.Task(on_server())) as sites,
        pytest.raises(fedserve.FedserveError, match=message),
    ):
        sites.open()


def test_a_list_that_was_rebound_instead_of_filled_is_no_silent_zero_update():
    with federation(1, lambda: [np.ones(2)]) as sites:
        (round_,) = sites.open()
        with pytest.raises(fedserve.UpdateRefused, match=r"weights\[:\] = trained"):
            round_.submit(1)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({}, "is screened-mean; `validation` in a task would give guard"),
        ({"evaluate": lambda _: 1}, "is ensemble; `validation` in the task would give guard"),
        ({"validation": (INPUTS, INPUTS[:, :2]), "loss": mse_loss}, "is guard; `train` in the"),
        (
            {"validation": (INPUTS, INPUTS[:, :2]), "metric": mse_loss, "train": print},
            "is ensemble; a `loss` that torch can differentiate would give guard",
        ),
        (
            {"validation": (INPUTS, INPUTS[:, :2]), "loss": lambda *x: mse_loss(*x).item()},
            "is ensemble; a `loss` that torch can differentiate would give guard",
        ),
    ],
)
def test_the_log_says_which_default_was_chosen_and_what_would_be_stronger(fields, said, caplog):
    caplog.set_level(logging.INFO, "fedserve")
    with fedserve.Server(task=fedserve.Task(zoo.mlp(), **fields)):
        assert f"the default rule for this task {said}" in caplog.text
