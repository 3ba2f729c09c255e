"""A real server and real clients on a CUDA back end, emulated or not."""

import copy

import numpy as np
import pytest
import torch

import fedserve
from fedserve.rules.registry import BUILT_IN
from fedserve.tasks.training import train_sgd
from tests.backdoors import garments
from tests.cuda.tiled import leave_no_room, shrink_tiles
from tests.server.harness import federation

SITES = 7
CONFIG = {"learning_rate": 0.1, "local_epochs": 1, "batch_size": 16}


def _examples(count, seed):
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs[:, :3].argmax(1)


def small_task():
    torch.manual_seed(0)
    layers = torch.nn.Linear(6, 9), torch.nn.BatchNorm1d(9), torch.nn.Linear(9, 3)
    return fedserve.Task(
        torch.nn.Sequential(*layers),
        validation=_examples(128, seed=99),
        train=train_sgd,
        config=CONFIG,
        client_examples=32,
    )


def train_two_rounds(backend, rule, **run):
    """The committed weights, and each round's record. Site 0 flips its sign."""
    task = small_task()
    settings = {"backend": backend}
    with federation(
        SITES, lambda: copy.deepcopy(task.model), task, settings, rule=rule, **run
    ) as f:
        records = []
        for _ in range(2):
            for site, (round_, model) in enumerate(zip(f.open(), f.models, strict=True)):
                torch.manual_seed(site)
                train_sgd(model, *_examples(32, site), CONFIG)
                round_.submit(32, round_.update() * (1 if site else -10))
            records.append(f.server.close_round())
        return f.server.weights(), records


class ServerRounds:
    @pytest.mark.parametrize("rule", BUILT_IN)
    def test_every_rule_trains_the_model_that_the_cpu_does(self, backend, rule):
        weights, records = train_two_rounds(backend, rule)
        expected, on_cpu = train_two_rounds(None, rule)
        assert [record.status for record in records] == ["committed"] * 2
        assert [record.chosen for record in records] == [record.chosen for record in on_cpu]
        assert not np.allclose(
            weights["0.weight"], small_task().model[0].weight.detach(), atol=1e-3
        )
        for name, values in expected.items():
            np.testing.assert_allclose(weights[name], values, atol=1e-3, err_msg=name)

    def test_a_backdoor_is_removed_and_a_second_run_gives_the_same_bits(self, backend):
        def run():
            with garments.served({"backend": backend}) as group:
                records = [garments.play(group) for _ in range(18)]
                return group.server.weights(), records

        (weights, records), (again, _) = run(), run()
        blamed = {site for record in records for each in record.backdoors for site in each.blamed}
        assert blamed == set(garments.ATTACKERS) and garments.rates(weights)[1] < 0.15
        assert garments.same_weights(weights, again)

    def test_an_update_with_nan_is_refused_and_the_round_goes_on(self, backend):
        with federation(3, settings={"backend": backend}, rule="fedavg", min_clients=2) as f:
            bad, *good = f.open()
            update = np.zeros_like(bad.update())
            update[-1] = np.nan
            with pytest.raises(fedserve.UpdateRefused, match="'weight' holds NaN"):
                bad.submit(1, update)
            for round_, value in zip(good, [1, 2], strict=True):
                round_.submit(1, np.full_like(update, value))
            assert f.server.close_round().status == "committed"
            assert (f.server.weights()["weight"] == 1.5).all()


_IN_EVERY_RUN = ("guard", "foolsgold")
_TILED_RUNS = [
    *(
        pytest.param(rule, {}, id=rule, marks=() if rule in _IN_EVERY_RUN else pytest.mark.heavy)
        for rule in BUILT_IN
    ),
    ("median", {"rule_params": {"arc": True, "bucketing": 2, "nnm": True, "f": 1}}),
    ("ensemble", {"transfer": "int8"}),
]


class TiledRounds:
    @pytest.mark.parametrize(("rule", "run"), _TILED_RUNS)
    def test_rows_on_the_host_train_the_same_bits_as_rows_on_the_card(
        self, backend, monkeypatch, caplog, rule, run
    ):
        shrink_tiles(monkeypatch, SITES, 64)  # of the model's 129 values
        expected, _ = train_two_rounds(backend, rule, **run)
        leave_no_room(monkeypatch)
        with caplog.at_level("INFO", "fedserve"):
            weights, records = train_two_rounds(backend, rule, **run)
        assert "stay on the host" in caplog.text
        assert [record.status for record in records] == ["committed"] * 2
        assert garments.same_weights(weights, expected)
