"""Runs whose parameters travel as 8 or 4 bits."""

import ml_dtypes
import numpy as np
import pytest

import fedserve
from fedserve import blocks
from fedserve.client.connection import checksum
from fedserve.errors import UpdateRefused
from fedserve.rules.registry import BUILT_IN
from fedserve.wire.chunks import frame
from tests.ops.harness import cli
from tests.server.harness import federation
from tests.store import runs

both = pytest.mark.parametrize("transfer", ["int8", "int4"])


def flat_model(count=70_001):
    return lambda: {"a": np.zeros(count - 30, np.float32), "b": np.zeros(30, np.float32)}


def mixed_model():
    noise = np.random.default_rng(0)
    dtypes = [np.float32, np.float64, ml_dtypes.bfloat16, np.float16, np.complex64]
    sizes = [70_001, 33, 101, 7, 5]
    model = {f"p{i}": noise.random(sizes[i]).astype(dtype) for i, dtype in enumerate(dtypes)}
    return model | {"running_var": np.ones(3, np.float32), "count": np.zeros(2, np.int32)}


def train(model, *seed):
    noise = np.random.default_rng(seed)
    for name, values in model.items():
        values += 1 if name == "count" else (noise.random(values.shape) / 8).astype(values.dtype)


def same_bits(model, weights):
    return all(model[name].tobytes() == np.asarray(weights[name]).tobytes() for name in model)


def play(f, absent=()):
    """A round; returns the bytes that each site that came had to download."""
    traffic, fetched = f.server.app.host.runs["default"].traffic, {}
    number = f.server.open_round().number
    for index, (client, model) in enumerate(zip(f.clients, f.models, strict=True)):
        if index not in absent:
            before = traffic.downloaded_bytes
            round_ = client.receive(model)
            fetched[index] = traffic.downloaded_bytes - before
            assert same_bits(model, f.server.weights())
            train(model, number, index)
            assert round_.submit(1)
    assert f.server.close_round().status == "committed"
    return fetched


@both
@pytest.mark.parametrize("optimizer", ["sgd", "fedadam"])
def test_sites_hold_the_servers_bits_in_every_dtype_from_steps_alone(transfer, optimizer):
    with federation(3, mixed_model, transfer=transfer, optimizer=optimizer, rule="median") as f:
        whole, *later = (play(f)[0] for _ in range(4))
        assert all(whole / fetched > {"int8": 3.8, "int4": 7}[transfer] for fetched in later)
        assert (f.server.weights()["count"] == 4).all()


@both
def test_a_site_that_misses_rounds_fetches_their_steps_or_else_the_model(transfer):
    kept = {"int8": 3, "int4": 7}[transfer]
    with federation(3, mixed_model, transfer=transfer, min_clients=1, rule="fedavg") as f:
        whole = play(f)[0]
        for _ in range(kept - 1):
            step = play(f, absent=(1, 2))[0]
        assert play(f, absent=(2,))[1] == pytest.approx(kept * step, rel=0.01)
        assert play(f)[2] == whole


def test_a_site_whose_copy_is_spoiled_fetches_the_model():
    with federation(1, flat_model(), transfer="int8") as f:
        whole = play(f)[0]
        f.clients[0]._site.held.payload[103] = 0x40
        assert play(f)[0] > whole > 3 * play(f)[0]


@both
def test_buffers_are_exact_and_parameters_lose_nothing_over_the_rounds(transfer):
    update = np.random.default_rng(0).standard_normal(70_001).astype(np.float32)
    with federation(1, flat_model(), transfer=transfer, buffers=["b"]) as f:
        sent = np.zeros(70_001 - 30)
        for _ in range(8):
            (round_,) = f.open()
            codes = round_.encode(1, update)[1][0][: -4 * 30]
            sent += blocks.decode(codes, int(transfer[3]))[: len(sent)]
            round_.submit(1, update)
            f.server.close_round()
        weights, step = f.server.weights(), np.abs(update).max() / (2 ** (int(transfer[3]) - 1) - 1)
    assert np.abs(weights["a"] - sent).max() < 0.6 * step
    assert 0 < np.abs(weights["a"] - 8 * update[:-30]).mean() < step
    assert (weights["b"] == np.cumsum([update[-30:]] * 8, axis=0, dtype=np.float32)[-1]).all()


@both
def test_a_restart_and_a_rollback_end_in_the_same_bits(tmp_path, transfer):
    with runs.stateful(tmp_path / "calm", transfer=transfer) as sites:
        runs.play(sites, 1, 2, 3, 4)
    for seeds in ([1, 2], [3], [4]):
        with runs.stateful(tmp_path / "cut", transfer=transfer) as sites:
            runs.play(sites, *seeds)
    assert "remainder" in runs.state_of(tmp_path / "calm")
    assert runs.state_of(tmp_path / "cut") == runs.state_of(tmp_path / "calm")
    cli("rollback", tmp_path / "cut", "--round", "2")
    assert runs.state_of(tmp_path / "cut") == runs.state_of(tmp_path / "calm", 2)


@pytest.mark.parametrize(
    "rule", sorted({*BUILT_IN} - {"guard", "ensemble", "fltrust", "screen-each"})
)
def test_every_rule_takes_them(rule):
    models = {}
    for transfer in ("float32", "int8"):
        with federation(
            7, flat_model(300), transfer=transfer, rule=rule, rule_params={"f": 1}
        ) as f:
            for index, round_ in enumerate(f.open()):
                noise = np.random.default_rng(index).standard_normal(300)
                round_.submit(1, np.linspace(-1, 1, 300) + noise * (index + 1) / 10)
            assert f.server.close_round().status == "committed"
            models[transfer] = f.server.weights()["a"]
    assert 0 < np.abs(models["int8"] - models["float32"]).mean() < 0.02


@pytest.mark.parametrize("transfer", ["float32", "int8", "int4"])
def test_colluders_still_count_once_though_each_rounds_in_its_own_way(transfer):
    noise = np.random.default_rng(0).standard_normal((8, 3000))
    with federation(10, flat_model(3000), transfer=transfer, rule="screened-mean") as f:
        for round_, row in zip(f.open(), [0, 1, 2, 3, 4, 5, 6, 7, 7, 7], strict=True):
            round_.submit(1, 1 + noise[row])
        weights = [row.weight for row in f.server.close_round().clients]
    assert weights == pytest.approx([1 / 8] * 7 + [1 / 24] * 3)


def test_the_score_on_record_is_that_of_the_quantised_model():
    import torch

    inputs = torch.randn(200, 8, generator=torch.Generator().manual_seed(0))
    targets, model = inputs[:, :1] * 2, torch.nn.Linear(8, 1)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)

    def evaluate(model, *_):
        return -torch.nn.functional.mse_loss(model(inputs), targets).item()

    task = fedserve.Task(model, validation=(inputs, targets), evaluate=evaluate)
    with federation(3, lambda: torch.nn.Linear(8, 1), task, transfer="int4", rule="ensemble") as f:
        for index, round_ in enumerate(f.open()):
            noise = np.random.default_rng(index).standard_normal(9) / 3
            round_.submit(1, np.eye(9)[1] * 2 + noise)
        record = f.server.close_round()
        model.load_state_dict({k: torch.tensor(x) for k, x in f.server.weights().items()})
    assert record.validation_score == pytest.approx(evaluate(model), rel=1e-6)
    assert all(abs(record.validation_score - x) > 1e-5 for x in record.candidates.values())


def altered(round_, change):
    header, parts = round_.encode(1, np.ones(70_001))
    parts = [memoryview(change(bytearray(parts[0])))]
    header.checksum, header.payload_bytes = checksum(parts), len(parts[0])
    return header, frame(parts, 1000)


@both
@pytest.mark.parametrize("scale", [0x7F80, 0x7FC0, 0x7F7F, 0xBF80, 0xFFFF])
def test_a_hostile_scale_is_refused_and_the_round_goes_on(transfer, scale):
    def spoil(payload):
        payload[5 * blocks.block_bytes(int(transfer[3])) + 1] = scale >> 8
        return payload

    with federation(2, flat_model(), transfer=transfer, rule="fedavg", min_clients=1) as f:
        hostile, honest = f.open()
        receipt = f.connection.upload(*altered(hostile, spoil))
        assert receipt.code == "values" and "'a' has a scale" in receipt.reason
        honest.submit(1, np.full(70_001, 7))
        assert [row.status for row in f.server.close_round().clients] == ["refused", "accepted"]
        assert f.server.weights()["a"] == pytest.approx(7, rel=0.01)


@pytest.mark.parametrize("change", [lambda x: x[:-1], lambda x: x[:-66], lambda x: x + bytes(66)])
def test_a_hostile_length_is_refused(change):
    with federation(1, flat_model(), transfer="int8") as f:
        assert f.connection.upload(*altered(f.open()[0], change)).code == "layout"


def test_blocks_are_refused_by_a_run_that_is_exact():
    with federation(1) as f:
        header, parts = f.open()[0].encode(1)
        header.quantised = True
        assert "transfer is float32" in f.connection.upload(header, frame(parts)).reason


def test_nan_is_refused_by_its_tensors_name():
    with federation(1, flat_model(), transfer="int4") as f:
        (round_,) = f.open()
        f.models[0]["b"][0] = np.nan  # in a block that begins in `a`
        with pytest.raises(UpdateRefused, match="'b' holds NaN"):
            round_.submit(1)
        (row,) = f.server.close_round().clients
        assert row.status == "refused" and "'b' holds NaN" in row.reason


def test_a_client_without_the_codec_can_take_part():
    with federation(1, flat_model(), transfer="int4") as f:
        header, _ = f.open()[0].encode(1)
        parts = [memoryview(np.full(70_001, 7, np.float32).tobytes())]
        header.quantised, header.payload_bytes, header.checksum = False, 4 * 70_001, checksum(parts)
        assert f.connection.upload(header, frame(parts)).accepted
        f.server.close_round()
        assert (f.server.weights()["a"] == 7).all()


@both
def test_spilled_rows_give_the_same_model(transfer):
    hashes = []
    for settings in ({}, {"memory_budget_mb": 1}):
        with federation(3, flat_model(200_001), settings=settings, transfer=transfer) as f:
            play(f)
            hashes.append(f.server.history()[-1].model_hash)
    assert hashes[0] == hashes[1]
