"""What a client sends, right or wrong, and what becomes of the model."""

import itertools

import numpy as np
import pytest

import fedserve
from fedserve.wire.chunks import frame
from tests.server.harness import federation, small_model


def record_of(record, client):
    return next(row for row in record.clients if row.client_id == client)


def test_fedavg_weighs_by_examples_and_clients_get_the_result():
    with federation(rule="fedavg") as f:
        record = f.play([1, 2, 4], examples=[10, 10, 20])
        assert [row.weight for row in record.clients] == [0.25, 0.25, 0.5]
        f.open()
        assert (f.models[0]["weight"] == 2.75).all()


def test_the_default_without_validation_data_leaves_an_outlier_out():
    with federation() as f:
        assert f.play([1, 2, 400]).chosen == "screened-mean"
        assert (f.server.weights()["bias"] == 1.5).all()


def spoil(key, value):
    return lambda model: model[key].flat.__setitem__(2, value)


@pytest.mark.parametrize(
    ("damage", "examples", "words"),
    [
        (spoil("weight", np.nan), 1, ["'weight'", "NaN"]),
        (spoil("bias", -np.inf), 1, ["'bias'", "infinity"]),
        (lambda model: model.update(weight=np.zeros((8, 4))), 1, ["'weight'", "(8, 4)", "(4, 8)"]),
        (lambda model: model.pop("bias"), 1, ["lacks 'bias'"]),
        (lambda model: model.update(more=np.zeros(2)), 1, ["'more'"]),
        (lambda model: model.update(bias=np.zeros(4, int)), 1, ["'bias'", "int64"]),
        (len, -5, ["num_examples is -5"]),
        (len, 0, ["num_examples is 0"]),
        (len, 10**12, ["num_examples is 1000000000000"]),
        (len, 10**30, ["num_examples"]),
        (len, 2.5, ["whole number"]),
    ],
)
def test_a_bad_update_costs_only_its_senders_place(damage, examples, words):
    with federation(rule="fedavg") as f:
        bad, *good = f.open()
        damage(f.models[0])
        with pytest.raises(fedserve.UpdateRefused, match="site-0") as refusal:
            bad.submit(examples)
        for round_ in good:
            round_.submit(1, np.ones(36))
        record = f.server.close_round()
        assert (record.status, record_of(record, "site-0").status) == ("committed", "refused")
        for word in words:
            assert word in str(refusal.value) and word in record_of(record, "site-0").reason
        f.models[0] = small_model()
        assert len(f.play([1, 1, 1]).clients) == 3
        assert (f.server.weights()["weight"] == 2).all()


def test_a_model_that_does_not_fit_is_told_so_before_any_round():
    with federation() as f, pytest.raises(fedserve.UpdateRefused, match=r"\(8, 4\).*\(4, 8\)"):
        f.clients[0].receive({**small_model(), "weight": np.zeros((8, 4), np.float32)})


@pytest.mark.parametrize(("field", "value"), [("layout_hash", "x"), ("payload_bytes", 8)])
def test_the_server_checks_the_layout_itself(field, value):
    with federation() as f:
        header, parts = f.open()[0].encode(1)
        setattr(header, field, value)
        assert f.connection.upload(header, frame(parts)).code == "layout"


def test_no_examples_from_anyone_leaves_the_model_with_a_reason():
    with federation(rule="fedavg") as f:
        for round_ in f.open():
            with pytest.raises(fedserve.UpdateRefused):
                round_.submit(0, np.ones(36))
        record = f.server.close_round()
        assert record.status == "abandoned" and "0 usable updates" in record.reason
        assert not f.server.weights()["weight"].any()


def test_an_inflated_count_cannot_take_the_model_over():
    with federation(5, rule="fedavg") as f:
        record = f.play([0] * 5, examples=[100, 100, 100, 100, 10**9])
        assert (record.clients[4].reported_examples, record.clients[4].examples) == (10**9, 1000)


@pytest.mark.parametrize("rule", ["median", "trimmed-mean", "krum", "multi-krum"])
def test_a_huge_finite_value_never_wins(rule):
    with federation(5, rule=rule) as f:
        f.play([1e30, 1, 1, 1, 1])
        assert (f.server.weights()["weight"] == 1).all()


@pytest.mark.parametrize(
    ("dtype", "value", "optimizer"),
    [("float32", 3e38, "sgd"), ("float16", 4e4, "sgd"), ("float32", 1e30, "fedadam")],
)
def test_nothing_that_overflows_is_committed(dtype, value, optimizer):
    with federation(1, lambda: {"w": np.zeros(3, dtype)}, optimizer=optimizer) as f:
        f.play([value])
        record = f.play([value])
        assert record.status == "abandoned" and "overflow" in record.reason
        assert np.isfinite(f.server.weights()["w"]).all()


def test_krum_does_not_commit_on_too_few_updates():
    with federation(5, rule="krum") as f:
        for round_ in f.open()[:4]:
            round_.submit(1, np.ones(36))
        assert f.server.close_round().status == "abandoned"
        assert not f.server.weights()["weight"].any()


def test_arrival_order_does_not_change_the_model():
    hashes = set()
    for order in itertools.permutations(range(3)):
        with federation(rule="fedavg") as f:
            rounds = f.open()
            for index in order:
                rounds[index].submit(1, np.full(36, [1e8, 1, -1e8][index]))
            hashes.add(f.server.close_round().model_hash)
    assert len(hashes) == 1


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
def test_key_order_and_wrapper_prefixes_do_not_matter(prefix):
    with federation(1) as f:
        model = f.models[0] = {prefix + k: v for k, v in reversed(small_model().items())}
        (round_,) = f.open()
        model[f"{prefix}weight"] += np.arange(32).reshape(4, 8)
        round_.submit(1)
        f.server.close_round()
        assert f.server.weights()["weight"].ravel().tolist() == list(range(32))


def counting_model():
    return {"w": np.zeros(2, np.float32), "steps": np.array(1000), "flag": np.array([False])}


def test_integers_take_the_lower_median_and_stay_out_of_distances():
    with federation(5, counting_model, rule="krum") as f:
        for round_, model, steps in zip(f.open(), f.models, [2**62, *[1010] * 4], strict=True):
            model["steps"], model["flag"][0] = np.int64(steps), True
            round_.submit(1)
        record = f.server.close_round()
        weights = f.server.weights()
        assert (weights["steps"].dtype, weights["steps"], weights["flag"]) == ("int64", 1010, True)
        assert [row.score for row in record.clients] == [0] * 5
        f.open()


def test_an_integer_beyond_its_dtype_is_refused():
    with federation(1, counting_model) as f:
        (round_,) = f.open()
        f.models[0]["flag"] = np.array([2])
        with pytest.raises(fedserve.UpdateRefused, match="'flag' holds a value beyond bool"):
            round_.submit(1)


@pytest.mark.parametrize("chunk_bytes", [1, 3, 7, 1000])
@pytest.mark.parametrize("transfer", ["float32", "bfloat16"])
def test_chunks_may_be_cut_anywhere(chunk_bytes, transfer):
    with federation(1, counting_model, transfer=transfer) as f:
        (round_,) = f.open()
        f.models[0]["w"] += [1.5, -0.25]
        f.models[0]["steps"] += 1
        header, parts = round_.encode(1)
        assert header.payload_bytes == {"float32": 24, "bfloat16": 20}[transfer]
        assert f.connection.upload(header, frame(parts, chunk_bytes)).accepted
        f.server.close_round()
        weights = f.server.weights()
        assert (weights["w"].tolist(), weights["steps"]) == ([1.5, -0.25], 1001)


def test_an_interrupted_submit_cannot_be_repeated_from_half_a_difference(monkeypatch):
    def interrupted(_):
        raise KeyboardInterrupt

    with federation(1) as f:
        (round_,) = f.open()
        f.models[0]["bias"] += 1
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("fedserve.client.round.checksum", interrupted)
            round_.submit(1)
        with pytest.raises(fedserve.UpdateRefused, match="answered already"):
            round_.submit(1)
        round_.answer()
        assert f.server.close_round().clients[0].reason == "its submit was interrupted"
