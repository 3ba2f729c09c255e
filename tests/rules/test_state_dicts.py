"""`aggregate` on whole models."""

import numpy as np
import pytest
import torch
from torch import nn

from fedserve import ConfigError, aggregate, explain


def state_dicts(count=7):
    torch.manual_seed(0)
    models = [nn.Sequential(nn.Linear(300, 200), nn.BatchNorm1d(200)) for _ in range(count)]
    for index, model in enumerate(models):
        for _ in range(index):
            model(torch.randn(4, 300))
    return [model.state_dict() for model in models]


def flat(state):
    return torch.cat([state[k].flatten() for k in sorted(state) if state[k].is_floating_point()])


@pytest.mark.parametrize("rule", ["median", "fedavg", "trimmed-mean", "multi-krum", "clipped-mean"])
def test_it_is_the_rule_on_the_flat_vectors(rule):
    states, options = state_dicts(), {"num_examples": range(1, 8)}
    states[3] = {f"module.{name}": x for name, x in reversed(states[3].items())}
    merged = aggregate(states, rule, **options)
    rows = [flat(state) for state in states]
    torch.testing.assert_close(flat(merged), aggregate(rows, rule, **options))
    assert list(merged) == list(states[0]) and merged["1.num_batches_tracked"] == 3
    nn.Sequential(nn.Linear(300, 200), nn.BatchNorm1d(200)).load_state_dict(merged)
    assert not {x.data_ptr() for x in merged.values()} & {x.data_ptr() for x in states[0].values()}


def test_each_tensor_keeps_its_kind():
    def model(value):
        return {
            "half": torch.tensor([value], dtype=torch.bfloat16),
            "nested": [np.array(1e9 + value), (np.complex64([value * 1j]),)],
            "mask": np.float32([0, -np.inf]),
            "flag": np.array([value > 1]),
            "name": "stays",
        }

    merged = aggregate([model(1), model(2), model(9)])
    assert repr(merged) == repr(model(2))


def test_flowers_lists_of_layers():
    layers = [
        [np.full((2, 2), x, np.float32), np.full(2, -x, np.float32)] for x in (1, 2, 3, 4, 99)
    ]
    outcome = explain(layers, "multi-krum")
    assert [layer.mean() for layer in outcome.update] == [2.5, -2.5] and outcome.weights[4] == 0


@pytest.mark.parametrize("rule", ["median", "krum"])
@pytest.mark.parametrize(
    ("row", "harm", "message"),
    [
        (2, lambda s: s["0.weight"].fill_(np.nan), "row 2 holds NaN or infinity, in '0.weight'"),
        (
            0,
            lambda s: s["1.weight"][1:].fill_(np.inf),
            "row 0 holds NaN or infinity, in '1.weight'",
        ),
        (2, lambda s: s.pop("0.bias"), "only one of rows 0 and 2 has '0.bias'"),
        (2, lambda s: s["0.weight"].t_(), r"'0.weight' is float32\(300, 200\) in row 2"),
    ],
)
def test_a_bad_model_is_named(rule, row, harm, message):
    states = state_dicts()
    harm(states[row])
    with pytest.raises(ConfigError, match=message):
        aggregate(states, rule)
