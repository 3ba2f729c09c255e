"""The strategy through Flower's own `Strategy.start`, with nodes that answer in this process."""

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Error, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from flwr.supercore.task_identity import TaskIdentity

import fedserve
from fedserve.flower.strategy import Robust


@pytest.fixture(autouse=True)
def identity():
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1


class Nodes:
    def __init__(self, nodes):
        self.nodes = dict(enumerate(nodes, start=10))

    def get_node_ids(self):
        return list(self.nodes)

    def send_and_receive(self, messages, timeout):
        return [
            Message(self.nodes[m.metadata.dst_node_id](m.content["arrays"]), reply_to=m)
            for m in messages
        ]


def node(step=1, examples=10, metrics=None, **replaced):
    def answer(arrays):
        trained = {name: Array(np.array(a.numpy() + step)) for name, a in arrays.items()}
        reported = MetricRecord({"num-examples": examples, **(metrics or {"loss": 0.5})})
        return RecordDict({"arrays": ArrayRecord(trained | replaced), "metrics": reported})

    return answer


def model():
    return {"weight": np.zeros((2, 3), np.float32), "bias": np.zeros(2), "steps": np.array(0)}


def run(strategy, nodes):
    initial = ArrayRecord({name: Array(values) for name, values in model().items()})
    return strategy.start(Nodes(nodes), initial, num_rounds=2)


def test_fedavg_matches_flowers_own_and_keeps_order_and_dtypes():
    nodes = [node(1, 10), node(2, 20), node(4, 10)]
    ours, theirs = run(Robust(rule="fedavg"), nodes), run(FedAvg(), nodes)
    assert [(k, a.dtype) for k, a in ours.arrays.items()] == [
        (k, v.dtype.name) for k, v in model().items()
    ]
    for name in ("weight", "bias"):
        assert ours.arrays[name].numpy() == pytest.approx(theirs.arrays[name].numpy())
    assert ours.train_metrics_clientapp == theirs.train_metrics_clientapp
    assert ours.evaluate_metrics_clientapp == theirs.evaluate_metrics_clientapp


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (node(bias=Array(np.array([0, np.nan]))), "'bias' holds NaN"),
        (node(weight=Array(np.zeros((3, 2), np.float32))), "(3, 2)"),
        (node(weight=Array("float32", (2, 3), "numpy.ndarray", b"junk")), "cannot be read"),
        (node(steps=Array(np.array("text"))), "'steps'"),
        (node(examples=-1), "num-examples is -1"),
        (node(examples=float("nan")), "num-examples is nan"),
        (lambda _: RecordDict(), "MetricRecord"),
        (lambda _: Error(1, "out of memory"), "out of memory"),
    ],
)
def test_a_bad_reply_costs_only_its_senders_place(bad, reason):
    strategy = Robust(rule="fedavg")
    result = run(strategy, [bad, node(), node()])
    assert (result.arrays["weight"].numpy() == 2).all()
    assert reason in strategy.history[0].clients[0].reason


@pytest.mark.parametrize("metrics", [{"loss": float("nan")}, {"loss": [1.0, 2.0]}, {"other": 1}])
def test_odd_metrics_are_left_out(metrics):
    result = run(Robust(), [node(metrics=metrics), node(), node()])
    assert (
        result.train_metrics_clientapp[1] == result.evaluate_metrics_clientapp[1] == {"loss": 0.5}
    )


def test_a_task_brings_the_ensemble():
    task = fedserve.Task(model(), evaluate=lambda m: -abs(m["bias"][0] - 2))
    strategy = Robust(task=task)
    result = run(strategy, [node(-1000), *[node()] * 4])
    assert (result.arrays["bias"].numpy() == 2).all()
    assert [(r.rule, r.chosen) for r in strategy.history] == [("ensemble", "krum")] * 2


def test_too_few_updates_leave_the_model_alone():
    strategy = Robust(rule="krum")
    assert not run(strategy, [node(examples=0), *[node()] * 4]).arrays
    assert "min_clients is 5" in strategy.history[0].reason


def test_a_constant_mask_of_infinities_trains():
    def answer(arrays):
        trained = ArrayRecord({**arrays, "weight": Array(arrays["weight"].numpy() + 1)})
        return RecordDict({"arrays": trained, "metrics": MetricRecord({"num-examples": 1})})

    initial = {"weight": np.zeros(2, np.float32), "mask": np.float32([0, -np.inf])}
    initial = ArrayRecord({name: Array(values) for name, values in initial.items()})
    arrays = Robust().start(Nodes([answer] * 3), initial, num_rounds=2).arrays
    assert [a.numpy().tolist() for a in arrays.values()] == [[2, 2], [0, -np.inf]]
