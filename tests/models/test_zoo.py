"""If `state_dict` and `load_state_dict` round-trip a model, it federates."""

import pytest
import torch
from torch import distributed
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import fedserve
from fedserve.store.export import export_model
from tests.engine.masked import HELD_OUT, examples
from tests.models.zoo import AT_THE_SITES, ZOO, mlp
from tests.server.harness import federation

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

TASKS = {
    "screened-mean": {},
    "ensemble": {"validation": HELD_OUT},
    "guard": {"validation": HELD_OUT, "train": lambda *given: train(*given[:3])},
}


def logits(model, inputs):
    outputs = model(inputs)
    return getattr(outputs, "logits", outputs)


def train(model, inputs, targets):
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        cross_entropy(logits(model, inputs), targets).backward()
        optimizer.step()


def outputs_of(model):
    with torch.no_grad():
        return logits(model.eval(), HELD_OUT[0])


def federate(server_model, make_site_model, rule, folder):
    """Two rounds. Returns the sites' models, and the exports of rounds 0 and 2."""
    task = fedserve.Task(server_model, **TASKS[rule])
    chosen = {"rule": rule} if rule == "ensemble" else {}  # the others are defaults
    with federation(3, make_site_model, task, rounds=2, **chosen) as sites:
        for _ in range(2):
            for index, (round_, model) in enumerate(zip(sites.open(), sites.models, strict=True)):
                train(model, *examples(index))
                assert round_.submit(200)
            record = sites.server.close_round()
            assert (record.rule, record.status, record.alert) == (rule, "committed", None)
        for client, model in zip(sites.clients, sites.models, strict=True):
            assert client.receive(model) is None
        exports = [folder / f"{number}.safetensors" for number in (0, 2)]
        for export in exports:
            export_model(sites.server.state_dir / "runs/default", export, int(export.stem))
    return sites.models, exports, record


def check(make, make_site_model, rule, folder):
    torch.manual_seed(0)
    models, exports, record = federate(make(), make_site_model, rule, folder)
    first, last = make(), make()
    fedserve.load_weights(first, exports[0])
    fedserve.load_weights(last, exports[1])
    before, after = outputs_of(first), outputs_of(last)
    for model in models:
        torch.testing.assert_close(outputs_of(model), after, rtol=0, atol=0)
    assert cross_entropy(after, HELD_OUT[1]) < cross_entropy(before, HELD_OUT[1])
    if rule != "screened-mean":
        accuracy = (after.argmax(1) == HELD_OUT[1]).double().mean().item()
        assert record.validation_score == pytest.approx(accuracy, abs=0.011)


@pytest.mark.parametrize("rule", TASKS)
@pytest.mark.parametrize("name", ZOO)
def test_every_site_ends_with_the_exported_model_and_it_has_learnt(name, rule, tmp_path):
    check(ZOO[name], AT_THE_SITES.get(name, ZOO[name]), rule, tmp_path)


@pytest.mark.heavy
@pytest.mark.parametrize("rule", TASKS)
def test_sites_whose_model_opacus_has_made_private(rule, tmp_path):
    from opacus import PrivacyEngine

    def private():
        model, data = mlp(), DataLoader(TensorDataset(*HELD_OUT), 50)
        settings = {"noise_multiplier": 1, "max_grad_norm": 1, "poisson_sampling": False}
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        return PrivacyEngine().make_private(
            module=model, optimizer=optimizer, data_loader=data, **settings
        )[0]

    check(mlp, private, rule, tmp_path)
    check(private, private, rule, tmp_path)


@pytest.mark.heavy
@pytest.mark.parametrize("rule", TASKS)
def test_peft_adapters(rule, tmp_path):
    from peft import LoraConfig, get_peft_model

    def adapted():
        return get_peft_model(mlp(), LoraConfig(r=2, target_modules=["0"], modules_to_save=["2"]))

    check(adapted, adapted, rule, tmp_path)


@pytest.mark.heavy
@pytest.mark.parametrize("rule", TASKS)
def test_distributed_data_parallel(rule, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        check(mlp, lambda: DistributedDataParallel(mlp()), rule, tmp_path)
    finally:
        distributed.destroy_process_group()
