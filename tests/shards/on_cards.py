"""Ranks that hold their columns on cards, emulated or real."""

import numpy as np
import pytest

from tests.cuda.rounds import train_two_rounds
from tests.kernels.conformance import PRIMITIVES
from tests.kernels.inputs import make_rows
from tests.shards.test_backend import CPU, stored


class ShardsOnCards:
    @pytest.mark.parametrize("budget", [None, 2000])
    def test_every_primitive_agrees_with_the_cpu(self, backend, tmp_path, budget):
        rows = make_rows("normal", 7, 501)
        spread, whole = backend.matrix(stored(backend, rows, budget, tmp_path)), CPU.matrix(rows)
        for name, run in PRIMITIVES.items():
            np.testing.assert_allclose(
                run(backend, spread), run(CPU, whole), 1e-4, 1e-4, err_msg=name
            )

    @pytest.mark.parametrize(
        ("rule", "run"),
        [
            ("guard", {}),
            ("foolsgold", {}),
            ("centered-clipping", {"transfer": "int8"}),
            ("median", {"rule_params": {"arc": True, "nnm": True, "f": 1}}),
        ],
    )
    def test_a_server_trains_the_model_of_one_cpu(self, backend, rule, run):
        (weights, _), (expected, _) = (train_two_rounds(on, rule, **run) for on in (backend, None))
        for name, values in expected.items():
            np.testing.assert_allclose(weights[name], values, atol=2e-3, err_msg=name)
