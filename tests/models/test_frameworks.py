"""Keras, JAX and lists of arrays, at the sites and as a task's model."""

import os
from collections import namedtuple

import numpy as np
import pytest

import fedserve
from fedserve.store.export import export_model
from tests.engine.masked import HELD_OUT
from tests.models import zoo
from tests.server.harness import federation

INPUTS, TARGETS = (part.numpy() for part in HELD_OUT)
Layer = namedtuple("Layer", "weight bias")


def test_nested_arrays_are_filled_in_place_or_replaced():
    def model():
        fixed = np.zeros(2, np.float32)
        fixed.flags.writeable = False
        return {"layers": [Layer(np.zeros((2, 2)), fixed)], 3: np.float32(0), "act": np.tanh}

    with federation(1, model) as sites:
        weight = sites.models[0]["layers"][0].weight
        sites.play([2]), sites.open()
        assert sorted(sites.server.weights()) == ["3", "layers.0.bias", "layers.0.weight"]
    (layer,) = sites.models[0]["layers"]
    assert layer.weight is weight and weight[0, 0] == layer.bias[0] == sites.models[0][3] == 2


def test_a_list_takes_the_order_of_the_servers_model():
    task = fedserve.Task(zoo.batch_norm())
    state = [tensor.numpy() for tensor in task.model.state_dict().values()]
    with federation(1, lambda: list(map(np.zeros_like, state)), task) as sites:
        (round_,), weights = sites.open(), sites.models[0]
        weights[:] = [values + 1 for values in weights]
        round_.submit(1)
        sites.server.close_round(), sites.open()
    for merged, start in zip(weights, state, strict=True):
        np.testing.assert_allclose(merged, start + 1, rtol=1e-6)


@pytest.fixture(scope="module")
def keras():
    os.environ["KERAS_BACKEND"] = "jax"
    return pytest.importorskip("keras")


@pytest.mark.heavy
@pytest.mark.parametrize("subclassed", [False, True])
def test_keras_models_beside_a_site_that_uses_get_weights(keras, subclassed, tmp_path):
    class Network(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.parts = layers()

        def call(self, x):
            for part in self.parts:
                x = part(x)
            return x

    def layers():
        frozen = keras.layers.Dense(6, trainable=False)
        return [frozen, keras.layers.BatchNormalization(), keras.layers.Dense(2)]

    def make():
        model = Network() if subclassed else keras.Sequential(layers())
        model(INPUTS[:2])
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(True))
        return model

    task = fedserve.Task(make(), (INPUTS, TARGETS))
    start = task.model.get_weights()
    with federation(3, make, task, rounds=1) as sites:
        models, weights = sites.models[:], sites.models[2].get_weights()
        sites.models[2] = weights
        rounds = sites.open()
        models[2].set_weights(weights)
        for model in models:
            model.fit(INPUTS, TARGETS, verbose=0)
        weights[:] = models[2].get_weights()
        assert len(rounds[0].update()) == 4 * 6 + 14 and all(x.submit(400) for x in rounds)
        record = sites.server.close_round()
        for client, model in zip(sites.clients, sites.models, strict=True):
            assert client.receive(model) is None
        export_model(sites.server.state_dir / "runs/default", tmp_path / "model", None)
    fedserve.load_weights(exported := make(), tmp_path / "model")
    for held in (weights, models[0].get_weights()):
        assert all(map(np.array_equal, held, exported.get_weights()))
    assert all(map(np.array_equal, start, task.model.get_weights()))
    accuracy = (exported.predict(INPUTS, verbose=0).argmax(1) == TARGETS).mean()
    assert (record.rule, record.validation_score) == ("ensemble", accuracy)


@pytest.mark.heavy
def test_evaluate_may_use_what_a_keras_model_was_compiled_with(keras):
    def make():
        model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(2)])
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(True))
        return model

    def evaluate(model):
        return -model.evaluate(INPUTS, TARGETS, verbose=0)

    with federation(3, make, fedserve.Task(make(), evaluate=evaluate)) as sites:
        score = sites.play([0.1, 0.2, 0.3]).validation_score
        sites.open()
    assert score == pytest.approx(evaluate(sites.models[0]))


@pytest.mark.heavy
def test_a_keras_model_that_is_not_built_is_refused(keras):
    with pytest.raises(fedserve.ConfigError, match="no weights yet"):
        fedserve.load_weights(keras.Sequential([keras.layers.Dense(2)]), {"0": np.ones(1)})


@pytest.mark.heavy
def test_jax_pytrees_keep_their_containers_and_dtypes():
    jax = pytest.importorskip("jax")
    from flax import core, struct

    @struct.dataclass
    class State:
        params: dict
        steps: jax.Array

    def make():
        dense = core.freeze({"kernel": jax.numpy.ones((2, 2), "bfloat16")})
        variance = {"norm": {"var": jax.numpy.ones(2)}}
        return {"state": State({"dense": dense}, jax.numpy.array(0)), "batch_stats": variance}

    task = fedserve.Task(make(), evaluate=lambda tree: float(tree["batch_stats"]["norm"]["var"][0]))
    step = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)
    with federation(3, make, task, optimizer={"learning_rate": 0.5}) as sites:
        for round_, tree in zip(sites.open(), sites.models, strict=True):
            tree.update(step(tree))
            round_.submit(1)
        assert sites.server.close_round().validation_score == 2
        round_ = sites.open()[-1]
        with pytest.raises(fedserve.UpdateRefused, match=r"params\.update\(trained\)"):
            round_.submit(1)
    kernel = tree["state"].params["dense"]["kernel"]
    assert jax.tree.structure(tree) == jax.tree.structure(make()) and tree["state"].steps == 1
    assert isinstance(kernel, jax.Array) and kernel.dtype == "bfloat16" and kernel[0, 0] == 1.5

    with (
        federation(1, lambda: make()["state"]) as sites,
        pytest.raises(fedserve.ConfigError, match="put the model in a dict"),
    ):
        sites.open()


@pytest.mark.heavy
def test_a_flax_nnx_module():
    nnx = pytest.importorskip("flax.nnx")
    import optax

    def make(seed=1):
        rngs = nnx.Rngs(seed)
        layers = [nnx.BatchNorm(6, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)]
        return nnx.Sequential(*layers, nnx.Linear(6, 2, rngs=rngs))

    def loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(INPUTS), TARGETS).mean()

    with federation(3, make, fedserve.Task(make(0), (INPUTS, TARGETS))) as sites:
        for round_, model in zip(sites.open(), sites.models, strict=True):
            optimizer = nnx.Optimizer(model, optax.sgd(1), wrt=nnx.Param)
            for _ in range(10):
                optimizer.update(model, nnx.grad(loss)(model))
            round_.submit(400)
        record = sites.server.close_round()
        sites.open()
    model.eval()
    assert record.validation_score == pytest.approx((model(INPUTS).argmax(1) == TARGETS).mean())
    assert record.validation_score > 0.8
