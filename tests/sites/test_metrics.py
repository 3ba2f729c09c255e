"""What sites report, from `submit` and `evaluate` to the record, `status` and Prometheus."""

import csv
import io
import json
import logging
import math
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import numpy as np
import pytest
import torch
from torch import nn

import fedserve
from fedserve.site_metrics import MAX_METRICS
from fedserve.wire import federation_pb2 as pb
from tests.ops.harness import cli
from tests.server.harness import federation, live_server, names, small_model


def reporting(sites, reports, examples=None):
    for index, (round_, metrics) in enumerate(zip(sites.open(), reports, strict=True)):
        round_.submit(examples[index] if examples else 1, np.ones(36), metrics=metrics)
    return sites.server.close_round()


def test_the_headline_is_the_median_with_the_mean_and_the_worst_beside_it():
    reports = [{"loss": x, "f1": x / 10} for x in (1, 2, 6)]
    with federation(3) as sites:
        record = reporting(sites, reports, examples=[10, 10, 20])
        assert sites.server.history() == [record]
    assert record.metrics == {"loss": 2, "f1": 0.2}
    assert [client.metrics for client in record.clients] == reports
    loss, f1 = (record.metric_details[name] for name in ("loss", "f1"))
    assert (loss.mean, loss.worst, loss.worst_site, loss.sites) == (3.75, 6, "site-2", 3)
    assert (f1.worst, f1.worst_site) == (0.1, "site-0")


@pytest.mark.parametrize("lie", [1e12, -1e12, math.nan, math.inf, 1.7e308])
def test_a_liar_changes_no_headline_and_makes_up_none(lie):
    with federation(4) as sites:
        record = reporting(sites, [{"loss": 0.5}] * 3 + [{"loss": lie, "invented": 1}])
    assert record.metrics == {"loss": 0.5}
    assert record.clients[3].metrics["loss"] == (lie if abs(lie) == 1e12 else None)


def test_a_bad_metric_is_named_once_and_costs_no_update(caplog):
    good = {"a": torch.tensor(1.0, requires_grad=True), "val/acc@1": np.float32(0.5), "b": True}
    bad = {"text": "0.3", "vector": np.ones(2), "none": None, "<b>": 1, 7: 1}
    with federation(1) as sites, caplog.at_level(logging.WARNING):
        records = [reporting(sites, [report]) for report in (good | bad, good | bad, 0.5)]
    assert [record.status for record in records] == ["committed"] * 3
    assert records[0].metrics == {"a": 1, "val/acc@1": 0.5, "b": 1}
    assert [caplog.text.count(f"metric {name!r} is left out") for name in bad] == [1] * 5
    assert "must be a dict" in caplog.text


def test_the_server_holds_a_site_to_the_limits():
    many = {f"m{index:03}": 1 for index in range(500)} | {"a\nb": 1, "a" * 65: 1}
    with federation(1) as sites:
        (round_,) = sites.open()
        session = sites.clients[0].session
        sites.connection.report(
            pb.ReportRequest(caller=session.caller, model_hash="x", metrics={"z": 1})
        )
        header, parts = round_.encode(1, np.ones(36))
        header.metrics.update(many)
        assert session.upload(header, parts).accepted
        record = sites.server.close_round()
    assert list(record.clients[0].metrics) == sorted(many)[2:][:MAX_METRICS]


def bias(model):
    return {"bias": model["bias"][0], "loss": -model["bias"][0], "num_examples": 5}


def join(server, name, evaluate=bias):
    model = small_model()
    with fedserve.Client(server.address, name, patience_seconds=20) as client:
        for round_ in client.rounds(model, evaluate=evaluate):
            round_.submit(1, np.ones(36), metrics={"loss": 7})


def join_all(server, count=3):
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda name: join(server, name), names(count)))


def test_every_model_is_evaluated_the_final_one_included(tmp_path):
    run, task = {"clients_per_round": 3, "rounds": 2}, fedserve.Task(small_model())
    with fedserve.Server(run, task=task, state_dir=tmp_path, http="127.0.0.1:0") as server:
        join_all(server)
        history, status = server.history(), cli("status", tmp_path)
        scraped = urlopen(f"{server.app.status.http}/metrics").read().decode()
    assert [(x.status, x.evaluated_round, x.metrics["bias"]) for x in history] == [
        *(("committed", 0, 0), ("committed", 1, 1), ("evaluated", 2, 2))
    ]
    assert history[1].metrics == {"bias": 1, "loss": -1, "train_loss": 7}
    assert history[2].metric_details["bias"].sites == 3
    assert "bias 2 2 2 site-0 3 2" in " ".join(status.split())
    assert 'fedserve_site_metric{name="bias",run="default",statistic="median"} 2.0' in scraped
    assert "site-0" not in scraped
    rows = list(csv.DictReader(io.StringIO(cli("audit", tmp_path, "--format", "csv"))))
    assert json.loads(rows[-1]["metrics"]) == {"bias": 2, "loss": -2}


def test_a_late_site_adds_to_the_evaluation_and_the_run_can_go_on(tmp_path):
    def served(rounds):
        run = {"clients_per_round": 1, "rounds": rounds}
        return fedserve.Server(run, task=fedserve.Task(small_model()), state_dir=tmp_path)

    for name, rounds in (("early", 1), ("late", 1), ("early", 2)):
        with served(rounds) as server:
            join(server, name)
            history = server.history()
    assert [(x.number, x.status, len(x.clients)) for x in history] == [
        *((1, "committed", 1), (2, "evaluated", 2), (3, "committed", 1), (4, "evaluated", 1))
    ]


def test_a_run_that_only_evaluates_waits_for_its_sites_one_by_one():
    with live_server(rounds=0, clients_per_round=3, min_clients=3) as server:
        for name in names(3):
            assert server.app.host.runs["default"].state == "running"
            join(server, name)
        server.wait(20)
        (record,) = server.history()
    assert (record.status, record.evaluated_round, len(record.clients)) == ("evaluated", 0, 3)


def test_an_evaluation_outlives_a_refusal_and_a_restart(tmp_path):
    with federation(2, settings={"state_dir": tmp_path}, min_clients=1, rule="fedavg") as sites:
        sites.server.open_round()
        round_ = sites.clients[0].receive(small_model(), lambda _: {"accuracy": 0.25})
        with pytest.raises(fedserve.UpdateRefused):
            round_.submit(1, np.full(36, np.nan))
        sites.clients[1].receive(small_model()).submit(1, np.ones(36), metrics={"loss": 3})
        sites.clients[1].close()
    with federation(2, settings={"state_dir": tmp_path}, min_clients=1, rule="fedavg") as sites:
        assert sites.server.close_round().metrics == {"accuracy": 0.25, "loss": 3}


def test_evaluating_leaks_nothing_into_the_update_and_leaves_the_mode_as_it_was():
    def make_model():
        return nn.Sequential(nn.BatchNorm1d(2), nn.Dropout())

    with federation(1, make_model) as sites:
        sites.server.open_round()
        model = make_model()
        model[1].eval()
        round_ = sites.clients[0].receive(model, lambda m: {"x": m(torch.rand(9, 2) + 5).sum()})
        assert not round_.update().any()
        assert [part.training for part in model] == [True, False]


def test_a_server_that_exits_when_done_waits_for_a_slow_evaluation():
    def slow(model):
        if model["bias"][0]:
            time.sleep(0.8)
            assert server.app.expects_sites()
        return bias(model)

    run, limits = {"clients_per_round": 1, "rounds": 1}, {"idle_seconds": 0.2}
    with fedserve.Server(run, task=fedserve.Task(small_model()), limits=limits) as server:
        join(server, "a", slow)
        assert not server.app.expects_sites() and server.history()[-1].status == "evaluated"
