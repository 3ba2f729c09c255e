"""Runs a Flower `NumPyClient` against a fedserve server."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedserve.client.client import Client
from fedserve.errors import ConfigError, UpdateRefused
from fedserve.tensors.binding import positional_order

log = logging.getLogger("fedserve")


def run_numpy_client(
    numpy_client: Any, *arguments: Any, names: Sequence[str] | None = None, **options: Any
) -> None:
    """Calls `fit` in each round until the run ends. Other arguments are `fedserve.Client`'s.

    `names` says which tensor each of the client's arrays is. It is needed only if the server
    started from a weights file whose tensors are not named "0", "1" and so on.
    """
    with Client(*arguments, **options) as client:
        layout = client.session.layout
        specs = {name: spec for spec in layout.specs for name in spec.names}
        names = list(names or positional_order(layout, client.session.description.declared_order))
        if sorted(names) != sorted(specs):
            raise ConfigError(f"names must list each of the run's tensors once: {sorted(specs)}")
        model = {name: np.empty(specs[name].shape, specs[name].dtype) for name in names}
        for round_ in client.rounds(model):
            config = {**round_.config, "server_round": round_.number}
            arrays, examples, _ = numpy_client.fit([model[name].copy() for name in names], config)
            if len(arrays) != len(names):
                raise ConfigError(f"fit returned {len(arrays)} arrays instead of {len(names)}")
            loaded = dict(model)
            model.update(zip(names, arrays, strict=True))
            try:
                round_.submit(examples)
            except UpdateRefused as refusal:
                log.warning("%s", refusal)
            model.update(loaded)
