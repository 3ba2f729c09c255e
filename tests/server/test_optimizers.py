import numpy as np
import pytest

from tests.server.harness import federation


def reference(name, updates):
    w, m, v = 0.0, 0.0, 1e-6
    for g in updates:
        if name == "fedavgm":
            m = 0.9 * m + g
            w += m
            continue
        m = 0.9 * m + 0.1 * g
        v = 0.99 * v + 0.01 * g * g if name == "fedadam" else v - 0.01 * g * g * np.sign(v - g * g)
        w += 0.01 * m / (np.sqrt(v) + 1e-3)
    return w


@pytest.mark.parametrize("name", ["fedavgm", "fedadam", "fedyogi"])
def test_optimizers_follow_their_formulas_across_a_restart(name, tmp_path):
    updates = [1.0, -0.5, 0.01, 2.0]
    for half in (updates[:2], updates[2:]):
        with federation(optimizer=name, settings={"state_dir": tmp_path}) as f:
            for g in half:
                f.play([g, g, 100])
            weights = f.server.weights()
    assert weights["bias"] == pytest.approx(reference(name, updates), rel=1e-5)


def normalising_model():
    return {"w": np.ones(1, np.float32), "bn.running_var": np.ones(1, np.float32)}


def test_buffers_skip_the_optimizer():
    with federation(1, normalising_model, optimizer={"learning_rate": 2}) as f:
        f.play([-0.9])
        weights = f.server.weights()
    assert (weights["w"][0], weights["bn.running_var"][0]) == pytest.approx((-0.8, 0.1))


def test_a_variance_never_goes_negative():
    with federation(1, normalising_model) as f:
        f.play([-5])
        assert f.server.weights()["bn.running_var"] == 1
