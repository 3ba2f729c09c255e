"""python client.py SITE [ADDRESS]"""

import sys
from typing import Any

import jax
import optax
from rings import accuracy, make_params, network, points

import fedserve

site = int(sys.argv[1])
address = sys.argv[2] if len(sys.argv) > 2 else "127.0.0.1:7040"

params = make_params()
inputs, targets = points(site)


def loss(params: Any) -> jax.Array:
    logits = network.apply(params, inputs)
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


@jax.jit
def step(params: Any) -> Any:
    return jax.tree.map(lambda value, slope: value - 0.3 * slope, params, jax.grad(loss)(params))


with fedserve.Client(address, client_id=f"site-{site}") as client:
    for round_ in client.rounds(params):
        for _ in range(40):
            params.update(step(params))  # the client reads and fills this very dict
        round_.submit(num_examples=len(targets))

print(f"accuracy {accuracy(params, 101):.3f}")
