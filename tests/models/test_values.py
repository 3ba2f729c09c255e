"""Models as people really build them."""

import copy
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fedserve
from fedserve.store.export import export_model
from fedserve.tensors import named
from fedserve.tensors.layout import Layout
from tests.models.zoo import ZOO
from tests.server.harness import federation


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())

    def forward(self, x):
        return x + self.body(x)


def resnet():
    layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), Block(), Block(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(144, 2)).to(memory_format=torch.channels_last)


def sgd_step(model, loss):
    loss.backward()
    torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1).step()
    model.zero_grad()


def exported(f, tmp_path):
    export_model(f.server.state_dir / "runs/default", tmp_path / "model.safetensors", None)
    return load_file(tmp_path / "model.safetensors")


def assert_is_the_mean(merged, models):
    for name, tensor in merged.items():
        mean = torch.stack([model.state_dict()[name].double() for model in models]).mean(0)
        torch.testing.assert_close(tensor, mean.to(tensor.dtype), msg=name)


def test_a_resnet_averages_parameters_statistics_and_counters(tmp_path):
    torch.manual_seed(0)
    with federation(2, resnet, rule="fedavg") as f:
        for shift, (round_, model) in enumerate(zip(f.open(), f.models, strict=True)):
            sgd_step(model, model(torch.randn(8, 1, 8, 8) + 2 * shift).square().mean())
            round_.submit(8)
        f.server.close_round()
        merged = exported(f, tmp_path)
    assert_is_the_mean(merged, f.models)
    assert merged["1.num_batches_tracked"] == 1 and merged["1.running_mean"].any()
    resnet().load_state_dict(merged)


def test_a_transformer_stays_tied_and_its_frozen_layers_are_not_uploaded(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    def gpt():
        sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
        model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
        model.transformer.h[0].requires_grad_(False)
        return model

    torch.manual_seed(0)
    with federation(2, gpt, rule="fedavg") as f:
        for round_, model in zip(f.open(), f.models, strict=True):
            tokens = torch.randint(50, (2, 8))
            sgd_step(model, model(tokens, labels=tokens).loss)
            trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
            assert round_.encode(2)[0].payload_bytes == 4 * trainable
            round_.submit(2)
        f.server.close_round()
        merged, trained = exported(f, tmp_path), copy.deepcopy(f.models)
        f.open()
    assert_is_the_mean(merged, trained)
    assert f.models[0].lm_head.weight is f.models[0].transformer.wte.weight
    assert torch.equal(f.models[0].lm_head.weight, merged["transformer.wte.weight"])
    gpt().load_state_dict(merged)


def ones(dtype):
    layer = nn.Linear(2, 2, bias=False, dtype=dtype)
    nn.init.ones_(layer.weight)
    return layer


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_keeps_its_dtype_and_small_steps_add_up(dtype, tmp_path):
    step = torch.finfo(dtype).eps / 4
    for _ in range(2):
        with federation(1, lambda: ones(dtype), settings={"state_dir": tmp_path / "s"}) as f:
            f.play([step]), f.play([step])
            weight = exported(f, tmp_path)["weight"]
    assert weight.dtype == dtype and (weight.double() == 1 + 4 * step).all()


def test_float64_keeps_digits_that_float32_would_lose(tmp_path):
    for _ in range(2):
        with federation(
            1, lambda: ones(torch.float64), settings={"state_dir": tmp_path / "s"}
        ) as f:
            (round_,) = f.open()
            f.models[0].weight.data += 2**-40
            round_.submit(1)
            f.server.close_round()
            weight = exported(f, tmp_path)["weight"]
    assert weight.dtype == torch.float64 and (weight == 1 + 2**-39).all()


def test_a_wrapped_module_trains_like_the_plain_one():
    with federation(1, lambda: ones(torch.float32)) as f:
        inner = nn.Linear(2, 2, bias=False)
        f.models[0] = nn.DataParallel(inner)
        (round_,) = f.open()
        inner.weight.data += 1
        round_.submit(1)
        f.server.close_round()
        assert (f.server.weights()["weight"] == 2).all()


def test_a_client_in_a_narrower_dtype_does_not_report_rounding_as_training():
    task = fedserve.Task({"w": np.full(3, 1.001, np.float32)})
    with federation(1, lambda: {"w": torch.zeros(3, dtype=torch.bfloat16)}, task) as f:
        assert not f.open()[0].update().any()


def test_the_config_marks_frozen_and_tied_tensors_of_a_plain_dict():
    def model():
        return {name: np.ones(5, np.float32) for name in ("base.w", "embed", "head")}

    with federation(1, model, frozen=["base.*"], tied=[["embed", "head"]]) as f:
        f.models[0]["base.w"][:] = 9
        assert f.play([1]).status == "committed"
        assert len(f.open()[0].update()) == 5
        assert [values[0] for values in f.models[0].values()] == [1, 2, 2]


def test_a_site_that_changes_a_frozen_tensor_starts_each_round_from_the_runs(caplog):
    task = fedserve.Task(nn.Linear(2, 2))
    task.model.bias.requires_grad_(False)
    with federation(1, lambda: nn.Linear(2, 2), task, rounds=3) as f:
        for _ in range(3):
            (round_,) = f.open()
            assert torch.equal(f.models[0].bias, task.model.bias)
            for parameter in f.models[0].parameters():
                parameter.data += 1
            round_.submit(1)
            f.server.close_round()
        assert f.clients[0].receive(f.models[0]) is None
    assert torch.equal(f.models[0].bias, task.model.bias)
    assert caplog.text.count("this site changes 'bias', which the run holds frozen") == 1


def test_buffers_federates_a_parameter_that_is_updated_by_hand():
    def model():
        return nn.Sequential(nn.Linear(1, 1), ones(torch.float32).requires_grad_(False))

    with federation(1, model, buffers=["1.weight"]) as f:
        f.play([1])
        assert (f.server.weights()["1.weight"] == 2).all()


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_complex_weights_keep_both_parts_through_a_restart_and_an_export(dtype, tmp_path):
    def model():
        return {"w": torch.tensor([1 + 2j, 3], dtype=dtype), "z": torch.tensor(1j, dtype=dtype)}

    for _ in range(2):
        with federation(1, model, settings={"state_dir": tmp_path / "s"}) as f:
            (round_,) = f.open()
            f.models[0]["w"] += 1 - 1j
            round_.submit(1)
            f.server.close_round()
    export_model(tmp_path / "s/runs/default", tmp_path / "model.pt", None)
    saved = torch.load(tmp_path / "model.pt")
    assert saved["w"].tolist() == [3, 5 - 2j] and saved["z"] == 1j and saved["w"].dtype == dtype


def test_extra_state_stays_at_its_site():
    with federation(1, ZOO["extra_state_dict"]) as f:
        f.models[0][1].extra = {"site": "Oslo"}
        f.play([1]), f.open()
        assert f.models[0][1].extra == {"site": "Oslo"}
        assert "1._extra_state" not in f.server.weights()


def test_the_description_of_a_model_is_built_once(monkeypatch):
    with federation(3) as f:
        monkeypatch.delattr(Layout, "to_json")
        assert f.play([1, 2, 3]).status == "committed"


def test_a_run_that_was_stored_with_opacus_names_opens_under_the_plain_ones(tmp_path, monkeypatch):
    def model():
        tensors = {"exact": np.ones(2), "fixed": np.ones(2, np.float32)}
        return {f"_module.{name}": values for name, values in tensors.items()}

    settings = {"settings": {"state_dir": tmp_path}, "frozen": ["*fixed"]}
    with monkeypatch.context() as patch:
        patch.setattr(named, "_WRAPPERS", ())
        with federation(1, model, **settings) as f:
            f.play([1])
    with closing(sqlite3.connect(tmp_path / "runs/default/run.sqlite")) as database:
        database.executescript("DROP TABLE receipts; PRAGMA user_version = 1")
    with federation(1, model, **settings) as f:
        f.play([1])
        assert {name: x[0] for name, x in f.server.weights().items()} == {"exact": 3, "fixed": 1}


@pytest.mark.heavy
def test_one_tensor_over_two_gibibytes():
    size = 2**29 + 1000
    with federation(1, lambda: {"w": np.zeros(size, np.float32)}) as f:
        (round_,) = f.open()
        f.models[0]["w"][[0, 2**29, size - 1]] = [1, 2, 3]
        round_.submit(1)
        assert f.server.close_round().status == "committed"
        f.models[0]["w"][[0, 2**29, size - 1]] = 0
        f.open()
        assert f.models[0]["w"][[0, 2**29, size - 1]].tolist() == [1, 2, 3]
        assert np.count_nonzero(f.models[0]["w"]) == 3
