"""`weights`, as people save them."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import fedserve
from fedserve.store.export import export_model
from fedserve.tensors.files import read_weights
from tests.models import zoo


def shards(state, path, encoding="utf-8"):
    places = {name: f"part-{index % 2}.bin" for index, name in enumerate(state)}
    for shard in set(places.values()):
        torch.save({k: v for k, v in state.items() if places[k] == shard}, path.with_name(shard))
    path.write_text(json.dumps({"weight_map": places}, indent=1), encoding, newline="\r\n")


SAVERS = {
    "model.safetensors": save_file,
    "no-suffix": save_file,
    "model.pt": torch.save,
    "OLD.PTH": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "last.ckpt": lambda state, path: torch.save({"epoch": 3, "state_dict": state}, path),
    "parallel.pt": lambda state, path: torch.save(
        {f"module.{k}": v for k, v in state.items()}, path
    ),
    "arrays.npz": lambda state, path: np.savez(path, **state),
    "pytorch_model.bin.index.json": shards,
    "bom.index.json": lambda state, path: shards(state, path, "utf-8-sig"),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_run_starts_from_it(name, tmp_path):
    state, model = zoo.batch_norm().state_dict(), zoo.batch_norm()
    SAVERS[name](state, tmp_path / name)
    run = {"weights": tmp_path / name, "clients_per_round": 1}
    with fedserve.Server(run) as server, fedserve.Client(server.address, "a") as client:
        client.receive(model)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_float8_is_kept_through_a_restart_and_an_export(tmp_path):
    state = zoo.frozen_float8().state_dict()
    save_file(state, tmp_path / "model.safetensors")
    for _ in range(2):
        with fedserve.Server({"weights": tmp_path}, state_dir=tmp_path / "state"):
            export_model(tmp_path / "state/runs/default", tmp_path / "out", None)
    table = load_file(tmp_path / "out")["table"]
    assert table.dtype == torch.float8_e4m3fn and torch.equal(table.float(), state["table"].float())


def test_a_list_that_numpy_saved_serves_sites_with_lists(tmp_path):
    np.savez(tmp_path / "start.npz", *(np.full(1, index, np.float32) for index in range(12)))
    run, model = (
        {"weights": tmp_path / "start.npz", "clients_per_round": 1},
        list(np.zeros((12, 1))),
    )
    with fedserve.Server(run) as server, fedserve.Client(server.address, "a") as client:
        client.receive(model)
    assert np.concatenate(model).tolist() == list(range(12))


def write(content):
    return lambda path: path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("absent.pt", lambda path: None, "No such file"),
        ("empty", lambda path: path.mkdir(), "holds no weights file"),
        ("whole.pt", lambda path: torch.save(nn.Linear(1, 1), path), "only running its code"),
        ("tensor.pt", lambda path: torch.save(torch.ones(1), path), "is no state_dict"),
        ("cut.pt", write(b"PK\3\4"), "is damaged"),
        ("empty.pt", write(b""), "is damaged"),
        ("text.pt", write(b"version https://git-lfs"), "is damaged"),
        ("cut.safetensors", write(b"\xff\0\0\0\0\0\0\0{"), "as safetensors"),
        ("model.h5", write(b"\x89HDF"), "save the model's state_dict with"),
        ("bad.npz", write(b"nothing"), "as arrays"),
        ("config.json", write(b"{}"), "no index of shards"),
        ("far.json", write(b'{"weight_map": {"w": "../w.pt"}}'), "files beside it"),
        ("lost.json", write(b'{"weight_map": {"w": "w.pt"}}'), "No such file.*w.pt"),
    ],
)
def test_anything_else_is_refused_with_what_to_do(name, make, message, tmp_path):
    make(tmp_path / name)
    with pytest.raises(fedserve.ConfigError, match=message):
        read_weights(tmp_path / name)
